# The small setting: a tiny random backbone, two methods, and a moment for each case.
only: training,embedding,loading,histograms,stages
method: dparl,coda
seconds: 0.05
settings:
  backbone: test_vit.r160_in1k
  image_size: 32
  rank: 8
  prompt_blocks: 3
  epochs: 1
  batch_size: 8
  precision: float32
