_target_: blocks.Blocks
block_size: 64
