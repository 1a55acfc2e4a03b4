default: fused
