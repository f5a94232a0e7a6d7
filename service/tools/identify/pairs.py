"""Reads the input and output of `lrn identify`, and builds the descriptor for a match."""

from service.errors import InvalidTensorError
from service.spec.data_types import DataType
from service.spec.descriptor import LrnDescriptor
from service.spec.layouts import NCHW, Layout, check_shape, from_nchw
from service.spec.parameters import scalar_fields
from service.tools import workload
from service.tools.descriptors import Operator
from service.tools.files.tensors import Tensor, read_tensor
from service.tools.identify import search
from service.tools.identify.conventions import USUAL_LAYOUTS
from service.tools.identify.search import Finding, Pairing


def read_pair(
    input_name: str,
    output_name: str,
    layout: Layout | None,
    output_layout: Layout | None,
    operator: Operator | None,
) -> tuple[Tensor, Tensor, list[Pairing]]:
    """Read both tensors, and list the axis orders in which their shapes agree."""
    descriptor = operator.descriptor if operator and operator.sized else None
    x = read_tensor(input_name, descriptor.input_tensor if descriptor else None)
    sources = _layouts(x, layout)
    if operator and not x.is_raw:
        sources = _fitting_layouts(x, sources, operator)
        if operator.layer is not None:
            descriptor = None  # a model may be run with any batch, image size or type
    like, described = x.array, descriptor.output if descriptor else None
    if output_layout:
        like, described = from_nchw(x.nchw(sources[0]), output_layout), None
    y = read_tensor(output_name, described, like)
    targets = _layouts(y, output_layout)
    if layout and len(layout) == y.array.ndim and not (output_layout or y.is_raw):
        targets.insert(0, layout)
    if not (pairings := search.pairings(x.array, y.array, sources, targets)):
        raise InvalidTensorError(
            f"{y.name}: expected the shape {x.array.shape} like the input, found {y.array.shape}; "
            "--layout and --output-layout name other axis orders"
        )
    return x, y, pairings


def _fitting_layouts(x: Tensor, layouts: list[Layout], operator: Operator) -> list[Layout]:
    """Keep the layouts in which the input fits the descriptor, and refuse it if there is none."""
    fitting, errors = [], []
    for layout in layouts:
        try:
            workload.check_against(operator, x, layout)
            fitting.append(layout)
        except InvalidTensorError as error:
            errors.append(error.detail)
    if not fitting:
        raise InvalidTensorError(errors[0])
    return fitting


def _layouts(tensor: Tensor, given: Layout | None) -> list[Layout]:
    if tensor.is_raw:
        return [NCHW]
    layouts = [given] if given else list(USUAL_LAYOUTS.get(tensor.array.ndim, [NCHW]))
    check_shape(tensor.name, tensor.array.shape, layouts[0])
    return layouts


def descriptor_of(x: Tensor, y: Tensor, finding: Finding) -> LrnDescriptor:
    """Return the descriptor of the best match, with the strides that the two files have."""
    best = finding.verdict.matches[0]
    layout = best.convention.layout
    scalars, sizes = scalar_fields(best.parameters), x.nchw(layout).shape
    data_type = DataType.FLOAT16 if x.array.dtype.name == "float16" else DataType.FLOAT32
    strides = [_strides(x, layout), _strides(y, finding.output_layouts[layout])]
    return LrnDescriptor.from_scalars(scalars, data_type, sizes, strides)


def _strides(tensor: Tensor, layout: Layout) -> tuple[int, ...] | None:
    """Return the strides of a tensor's memory, or None if it is packed N, C, H, W."""
    array = tensor.array
    if tensor.is_raw:
        strides = tuple(step // array.itemsize for step in array.strides)
        return None if array.flags.c_contiguous else strides
    packed = sorted(layout, key=NCHW.index) == list(layout)
    return None if packed else workload.strides_of(tensor.nchw(layout).shape, layout)
