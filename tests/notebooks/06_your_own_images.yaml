products: 20
holdout: 0.2
backbone: test_vit.r160_in1k
settings: {pretrained: false, image_size: 32, rank: 8, lora_rank: 2, prompt_blocks: 3, epochs: 1, batch_size: 32}
