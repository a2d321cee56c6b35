"""`linear_jsd` and `linear_kl_div`: distillation through a student's and a teacher's LM heads."""
