/* A simulator in C that train-swarm can train against: each robot must bring its wheels to the speeds asked of it.
 *
 *   cc -Wall -Wextra -Werror -O2 examples/wheel_speeds.c -o wheel_speeds -lzmq -lm
 *   ./wheel_speeds PORT EPISODES [HOST]
 *
 * For your own robots, change the sizes and the three functions under "The task". The messages are described in
 * docs/swarm/reference/wire-protocol.md. They are little-endian, as x86 and ARM are.
 */
#include <errno.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <zmq.h>

enum { ROBOTS = 2, OBSERVATIONS = 2, ACTIONS = 3, STATS = 4, MAX_TICKS = 40, TIMEOUT_MS = 600000 };

/* A state's frames. This task has no poses and no payload, so it leaves the last three at zero. */
typedef struct {
    float observations[ROBOTS][OBSERVATIONS];
    uint32_t failures[ROBOTS];
    float rewards[ROBOTS];
    float stats[ROBOTS][STATS];
    float poses[ROBOTS][6];
    float payload[7];
} State;

/* ---- The task ---- */

static const float TOLERANCE = 0.15f;
static float speeds[ROBOTS][2], targets[ROBOTS][2];

static void reset(void) {
    for (int robot = 0; robot < ROBOTS; robot++)
        for (int wheel = 0; wheel < 2; wheel++) {
            speeds[robot][wheel] = 0;
            targets[robot][wheel] = 2 * (float)rand() / (float)RAND_MAX - 1;
        }
}

/* A robot's actions are the increments of its left and right wheels, then nonzero if it must let go and stop. */
static void act(float actions[ROBOTS][ACTIONS]) {
    for (int robot = 0; robot < ROBOTS; robot++)
        for (int wheel = 0; wheel < 2; wheel++)
            speeds[robot][wheel] = actions[robot][2] != 0 ? 0 : speeds[robot][wheel] + actions[robot][wheel];
}

/* Fills in the state, and returns whether the goal is reached. */
static bool observe(State *state) {
    bool reached = true;
    for (int robot = 0; robot < ROBOTS; robot++) {
        state->rewards[robot] = 0;
        for (int wheel = 0; wheel < 2; wheel++) {
            float error = targets[robot][wheel] - speeds[robot][wheel];
            state->observations[robot][wheel] = error;
            state->rewards[robot] -= fabsf(error);
            reached = reached && fabsf(error) < TOLERANCE;
        }
    }
    return reached;
}

/* ---- The protocol ---- */

static char endpoint[300];

static int checked(int result) {
    if (result >= 0) return result;
    fprintf(stderr, "%s: %s\n", endpoint, errno == EAGAIN ? "no word from the trainer" : zmq_strerror(errno));
    exit(1);
}

static void receive(void *socket, void *reply, int size) {
    int received = checked(zmq_recv(socket, reply, size, 0));
    if (received == size) return;
    fprintf(stderr, "%s: the reply has %d bytes, expected %d\n", endpoint, received, size);
    exit(1);
}

static void send_state(void *socket, const State *state, bool episode_done, bool reached_goal) {
    const uint8_t status[3] = {0, episode_done, reached_goal};
    checked(zmq_send(socket, status, sizeof status, ZMQ_SNDMORE));
    checked(zmq_send(socket, state->observations, sizeof state->observations, ZMQ_SNDMORE));
    checked(zmq_send(socket, state->failures, sizeof state->failures, ZMQ_SNDMORE));
    checked(zmq_send(socket, state->rewards, sizeof state->rewards, ZMQ_SNDMORE));
    checked(zmq_send(socket, state->stats, sizeof state->stats, ZMQ_SNDMORE));
    checked(zmq_send(socket, state->poses, sizeof state->poses, ZMQ_SNDMORE));
    checked(zmq_send(socket, state->payload, sizeof state->payload, 0));
}

static bool play_episode(void *socket) {
    State state = {0};
    float actions[ROBOTS][ACTIONS];
    char ok[2];
    bool reached = false;
    reset();
    observe(&state);
    for (int tick = 0; tick < MAX_TICKS && !reached; tick++) {
        send_state(socket, &state, false, false);
        receive(socket, actions, sizeof actions);
        act(actions);
        reached = observe(&state);
    }
    send_state(socket, &state, true, reached);
    receive(socket, ok, sizeof ok);
    return reached;
}

/* The whole number that the text spells, if it is from 1 to `most`, or else 0. */
static long count(const char *text, long most) {
    char *end;
    long value = strtol(text, &end, 10);
    return *end == '\0' && value >= 1 && value <= most ? value : 0;
}

int main(int argc, char **argv) {
    const bool complete = argc == 3 || argc == 4;
    long port = complete ? count(argv[1], 65535) : 0, episodes = complete ? count(argv[2], INT32_MAX) : 0;
    if (!port || !episodes) {
        fprintf(stderr, "usage: %s PORT EPISODES [HOST]\n", argv[0]);
        return 2;
    }
    srand(port); /* Each world gets its own episodes. */
    snprintf(endpoint, sizeof endpoint, "tcp://%s:%ld", argc == 4 ? argv[3] : "127.0.0.1", port);

    void *context = zmq_ctx_new(), *socket = zmq_socket(context, ZMQ_REQ);
    const int timeout = TIMEOUT_MS, linger = 1000;
    checked(zmq_setsockopt(socket, ZMQ_RCVTIMEO, &timeout, sizeof timeout));
    checked(zmq_setsockopt(socket, ZMQ_LINGER, &linger, sizeof linger));
    checked(zmq_connect(socket, endpoint));

    /* Robots, obstacles, observations, actions, stats, alphabet size, gate, distance scale. */
    const float handshake[8] = {ROBOTS, 0, OBSERVATIONS, ACTIONS, STATS, 1, 0, 1};
    char ok[2];
    checked(zmq_send(socket, handshake, sizeof handshake, 0));
    receive(socket, ok, sizeof ok);

    long successes = 0;
    for (long episode = 0; episode < episodes; episode++) successes += play_episode(socket);

    const uint8_t experiment_done[3] = {1, 1, 0};
    checked(zmq_send(socket, experiment_done, sizeof experiment_done, 0));
    zmq_close(socket);
    zmq_ctx_term(context);
    printf("%ld of %ld episodes reached the goal\n", successes, episodes);
    return 0;
}
