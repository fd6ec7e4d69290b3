"""Generation on tokens alone: the scheduler, the cache, the sampler and speculation."""
