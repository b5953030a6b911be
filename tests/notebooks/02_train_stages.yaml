# The small setting: a tiny random backbone, on a few images of the demo set.
stages: 3
backbone: test_vit.r160_in1k
image_size: 32
rank: 8
epochs: 1
batch_size: 64
settings:
  pretrained: false
  prompt_blocks: 3
  precision: float32
  validation: 0.05
  shots: 2
