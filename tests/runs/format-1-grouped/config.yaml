target: null
steps: 384
seed: 0
num_envs: 2
algo:
  name: ppo
  lr: 0.02
  schedule: constant
  target_kl: 0.01
  gamma: 0.99
  gae_lambda: 0.95
  horizon: 64
  epochs: 5
  minibatches: 4
  granularity: transition
  clip: 0.2
  value_clip: null
  value_coef: 0.5
  entropy_coef: 0.0
  max_grad_norm: 1.0
  normalize_reward: true
  normalize_advantage: false
model:
  hidden: [4]
  activation: tanh
  memory: none
  shared: false
  actor_groups: [camera, dial]
  critic_groups: [camera, dial]
  normalize_obs: true
  initial_std: 0.6
env: {}
device: cpu
precision: fp32
compile: 'off'
threads: 1
workers: 0
learners: 1
cluster: null
checkpoint_seconds: 60.0
