# The quickstart's task over the ARGoS protocol, with DDQN. See docs/swarm/guides/argos.md.
simulator: argos
port: [20001, 20002, 20003, 20004, 20005, 20006, 20007, 20008, 20009, 20010, 20011, 20012, 20013, 20014, 20015, 20016]

# Every tick is a round trip, so by default this takes a quarter of the quickstart's steps, and replays them.
eps_dec: 1.5e-4
eval_interval: 100000
eval_episodes: 100
