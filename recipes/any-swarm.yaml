# One policy with GSP for a swarm of any size. Try it on another: --load RUN --eval-only --num-robots 32
num_robots: [4, 8, 12]
num_obstacles: 2

learning_scheme: MAPPO
use_lstm: true
gamma: 0.985
gae_lambda: 0.9
entropy_coef: 0.02
batch_size: 1024

num_worlds: 96
num_steps: 3500000
eval_episodes: 96
