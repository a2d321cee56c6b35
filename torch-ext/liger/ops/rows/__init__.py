"""What the ops that treat each row apart share: one kernel, one autograd function, one reference driver."""
