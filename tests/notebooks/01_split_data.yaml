# The small setting.
stages: 3
shots: 4
