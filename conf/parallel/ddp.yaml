# Data parallelism: every rank holds the whole model, and takes a part of each batch.
layout: ddp
