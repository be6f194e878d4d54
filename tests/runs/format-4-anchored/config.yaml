target: null
steps: 384
seed: 0
num_envs: 2
algo:
  name: dqn
  lr: 0.002
  gamma: 0.99
  schedule: constant
  horizon: 64
  batch_size: 16
  updates_per_step: 0.25
  warmup_steps: 128
  buffer_size: 300
  n_step: 3
  tau: 1.0
  max_grad_norm: 10.0
  normalize_reward: false
  target_every: 128
  double: true
  dueling: true
  epsilon_start: 1.0
  epsilon_end: 0.04
  epsilon_steps: 61
  temperature: null
  top_p: 1.0
  monte_carlo: false
  cql: 0.0
  anchor: 1.0
model:
  hidden: [4]
  critic_hidden: null
  activation: relu
  layer_norm: false
  memory: none
  memory_size: 64
  shared: true
  share_encoders: true
  actor_groups: [camera, dial]
  critic_groups: [camera, dial]
  cnn:
    groups: [camera]
    layers: null
    features: null
    activation: relu
  sets:
    groups: []
    types: {}
    hidden: [64]
    features: 64
    activation: tanh
    layer_norm: true
    dropout: {}
  resnet:
    groups: []
    blocks: 8
    channels: 128
    features: 256
    scores: false
  encoder: null
  encoder_groups: null
  normalize_obs: true
  initial_std: 0.6
env: {}
opponent: self
init: null
imitate:
  steps: 128
  algo:
    name: bc
    horizon: 64
    teacher: <__main__:record.<locals>.<lambda>>
device: cpu
precision: fp32
compile: 'off'
threads: 1
workers: 0
worker_gpus: 0.0
worker_device: cpu
worker_timeout: 60.0
learners: 1
learner_timeout: 120.0
cluster: null
cluster_learners: false
cluster_timeout: 60.0
max_restarts: 10
subprocesses: false
checkpoint_seconds: 60.0
eval_every: null
eval_episodes: 20
eval_env: null
