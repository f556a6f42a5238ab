# PettingZoo's Pursuit on a small map: three pursuers share one policy. It needs the pettingzoo extra.
simulator: pettingzoo:sisl/pursuit-v6
simulator_arguments:
  x_size: 8
  y_size: 8
  n_pursuers: 3
  n_evaders: 4
  obs_range: 5
  n_catch: 1
  surround: false
  shared_reward: false
  max_cycles: 25

hidden_sizes: [64, 64]
gamma: 0.9
reward_scale: 0.2
huber: false
replace_target_counter: 100
eps_dec: 5.0e-4
eps_min: 0.1

num_steps: 20000
eval_interval: 5000
