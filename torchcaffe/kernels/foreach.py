"""Operators on lists of tensors, as torch.optim uses them. They have no public form."""

import torch

add, sign, sqrt = torch._foreach_add, torch._foreach_sign, torch._foreach_sqrt
norm = torch._foreach_norm
add_, sub_ = torch._foreach_add_, torch._foreach_sub_
mul_, div_ = torch._foreach_mul_, torch._foreach_div_
addcmul_, sqrt_ = torch._foreach_addcmul_, torch._foreach_sqrt_
copy_, zero_ = torch._foreach_copy_, torch._foreach_zero_
