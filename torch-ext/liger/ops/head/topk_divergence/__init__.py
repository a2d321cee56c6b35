"""`linear_topk_kl_div`: distillation through the LM head, from a teacher's stored top-k log-probabilities."""
