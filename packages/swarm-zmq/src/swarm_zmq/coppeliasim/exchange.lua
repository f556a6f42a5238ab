-- Added to the scene while swarm-zmq steps it, so that a tick's hundred calls need only two requests.
local sim = require('sim')

function sysCall_init() end

function drive(motors, speeds)
    for i, motor in ipairs(motors) do
        sim.setJointTargetVelocity(motor, speeds[i])
    end
    return #motors
end

-- One flat list: the time, then x, y and yaw of each body, then each sensor's distance, or -1 for none.
function observe(bodies, sensors)
    local numbers = {sim.getSimulationTime()}
    for _, body in ipairs(bodies) do
        local matrix = sim.getObjectMatrix(body, sim.handle_world)
        numbers[#numbers + 1] = matrix[4]
        numbers[#numbers + 1] = matrix[8]
        numbers[#numbers + 1] = math.atan(matrix[5], matrix[1])
    end
    for _, sensor in ipairs(sensors) do
        local detected, distance = sim.checkProximitySensor(sensor, sim.handle_all)
        numbers[#numbers + 1] = detected == 1 and distance or -1
    end
    return numbers
end
