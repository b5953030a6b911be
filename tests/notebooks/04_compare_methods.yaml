# The small setting: a tiny random backbone, on a few images of the demo set.
stages: 2
methods: [coda, dpg, dparl]
custom: true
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
  shots: 2
