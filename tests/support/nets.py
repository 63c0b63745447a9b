"""Short ways to write the prototxt of a test."""

from torchcaffe.formats import parse_definition


def inputs(**shapes):
    return "".join(
        f'layer {{ name: "{name}" type: "Input" top: "{name}" input_param {{ {shape(sizes)} }} }}\n'
        for name, sizes in shapes.items()
    )


def shape(sizes):
    return "shape { " + "".join(f"dim: {size} " for size in sizes) + "}"


def layer(kind, bottoms="x", tops="y", settings="", name=None):
    """Bottoms and tops are names between spaces. The layer is named after its first top."""
    name = (tops.split() or [kind])[0] if name is None else name
    wires = [f'bottom: "{b}"' for b in bottoms.split()] + [f'top: "{t}"' for t in tops.split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(wires)} {settings} }}\n'


def fc(bottom="x", top="y", outputs=2, settings="", name=None):
    fillers = 'weight_filler { type: "gaussian" } bias_filler { type: "gaussian" }'
    block = f"inner_product_param {{ num_output: {outputs} {fillers} }}"
    return layer("InnerProduct", bottom, top, f"{block} {settings}", name)


def conv(bottom="x", top="y", settings="num_output: 2 kernel_size: 3", name=None):
    block = f'convolution_param {{ {settings} weight_filler {{ type: "xavier" }} }}'
    return layer("Convolution", bottom, top, block, name)


def residual_net(layers):
    """Blocks of five layers, which keep their input finite at any depth."""
    parts, block = [inputs(b0=(1, 4, 8, 8))], "num_output: 4 kernel_size: 3 pad: 1"
    for i in range(layers // 5):
        parts += [
            conv(f"b{i}", f"c{i}", block),
            layer("BatchNorm", f"c{i}", f"c{i}", "batch_norm_param { eps: 1 }", f"norm{i}"),
            layer("Scale", f"c{i}", f"c{i}", "scale_param { filler { value: 0.001 } }", f"gain{i}"),
            layer("Eltwise", f"b{i} c{i}", f"b{i + 1}"),
            layer("ReLU", f"b{i + 1}", f"b{i + 1}", name=f"relu{i}"),
        ]
    return "".join(parts)


def define(*parts):
    return parse_definition("".join(parts), "net.prototxt")


def write(folder, *parts, name="net.prototxt"):
    path = folder / name
    path.write_text("".join(parts), encoding="utf-8")
    return path


FORCE = "force_backward: true\n"
