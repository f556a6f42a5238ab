# One policy with GSP for a swarm of any size. Try it on another: --load RUN --eval-only --num-robots 64
num_robots: [4, 8, 12]
num_obstacles: 2

learning_scheme: MAPPO
num_worlds: 96
batch_size: 1024
num_steps: 8000000
eval_episodes: 96
