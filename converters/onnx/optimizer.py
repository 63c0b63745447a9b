"""Tidies an ONNX model, in a time that is linear in its size."""

from typing import Any

from torchcaffe.core.extras import require

# Those of onnxscript's rules that our graphs have a use for. Its own choice has one that makes a
# Split of two Slices, and reads the whole graph at each node.
_RULES = (
    *("mul_by_1", "add_0", "sub_0", "div_by_1", "dropout_zero", "dropout_inference"),
    *("two_reshapes_matmul_reshape", "one_reshape_matmul_reshape"),
    *("cast_constant_of_shape", "cast_constant_of_shape_without_value"),
    *("collapse_slice", "collapse_slice2", "min_min", "max_max", "min_max", "max_min"),
    *("successive_clip_relu", "successive_relu_clip", "successive_relu", "successive_clip"),
    *("cast_cast", "no_op_cast", "no_op_expand", "reshape_reshape", "flatten_to_reshape"),
    *("no_op_transpose", "transpose_transpose", "unsqueeze_unsqueeze", "squeeze_reshape_1d"),
    *("no_op_static_scatter_nd", "no_op_dynamic_scatter_nd"),
    *("normalize_pad_format_conv", "fuse_pad_into_conv"),
    *("fuse_batchnorm_into_conv", "fuse_batchnorm_into_conv_transpose", "fuse_batchnorm_into_gemm"),
    *("remove_optional_bias_from_conv", "remove_optional_bias_from_conv_transpose"),
    "remove_optional_bias_from_gemm",
)


def optimize(model: Any) -> None:
    """Change an `onnx_ir.Model` in place."""
    optimizer = require("onnxscript.optimizer", "onnx")
    rewriter = require("onnxscript.rewriter", "onnx")
    common = require("onnxscript.rewriter.rules.common", "onnx")
    passes = require("onnx_ir.passes.common", "onnx")
    rules = [getattr(common, f"{name}_rule") for name in _RULES]
    if hasattr(common, "materialize_reshape_shape_rule"):  # which onnxscript 0.6.2 lacks
        rules.insert(0, common.materialize_reshape_shape_rule)
    passes.InlinePass()(model)
    for _ in range(2):
        optimizer.fold_constants(model, onnx_shape_inference=True)
        rewriter.rewrite(model, rules)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.OutputFixPass()(model)
    passes.NameFixPass()(model)
