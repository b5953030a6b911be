# The small setting: a tiny random backbone, on a few images of the demo set.
ablations: [rank, queue, static, generators, few_shot, closed_world, recipe]
seeds: [0]
stages: 2
shots: 2
ranks: [4, 8]
queue_sizes: [0, 5]
queue_orders: [fifo]
generators: [test_vit2.r160_in1k]
shot_counts: [1, 2]
methods: [dparl]
export: exported
formats: [csv, md, tex]
settings:
  backbone: test_vit.r160_in1k
  pretrained: false
  image_size: 32
  rank: 8
  prompt_blocks: 3
  epochs: 1
  batch_size: 64
  precision: float32
  validation: 0.05
