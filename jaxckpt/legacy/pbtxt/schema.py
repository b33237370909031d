"""The protobuf messages of unsupervised-videos, built at run time."""

import functools
from typing import Any

Message = Any

_ENUMS = {
    "InitType": "CONSTANT GAUSSIAN UNIFORM PRETRAINED",
    "DatasetType": "LABELLED UNLABELLED BOUNCING_MNIST BOUNCING_MNIST_FIXED VIDEO_PATCH",
}

# Each field is `name:type`, with `*` if it is repeated and `=value` if its default is not zero.
# They stand in the order of their numbers, which is the order in which they are written.
_MESSAGES = {
    "Data": """
        data_file:string dataset_name:string labels_file:string num_frames_file:string
        num_frames:int32=1 stride:int32=1 randomize:bool batch_size:int32 dataset_type:DatasetType
        image_size:int32 num_digits:int32 step_length:float video_ids_file:string
        image_size_x:int32 image_size_y:int32 patch_size_x:int32 patch_size_y:int32
        num_colors:int32 mean_file:string sample_times:int32=1""",
    "Param": """
        init_type:InitType scale:float epsilon:float momentum:float l2_decay:float
        gradient_clip:float eps_decay_factor:float=1 eps_decay_after:int32 file_name:string
        dataset_name:string""",
    "LSTM": """
        name:string num_hid:int32 w_dense:Param w_diag:Param b:Param w_input:Param w_output:Param
        b_output:Param has_input:bool has_output:bool use_relu:bool input_dims:int32
        output_dims:int32 input_dropprob:float output_dropprob:float""",
    "Logreg": "name:string num_inputs:int32 num_outputs:int32 w:Param b:Param dropprob:float",
    "Model": """
        name:string lstm:LSTM* logreg:Logreg timestamp:string* checkpoint_dir:string
        max_iters:int32 print_after:int32=1 validate_after:int32 save_after:int32
        display_after:int32 dec_seq_length:int32 lstm_dec:LSTM* squash_relu:bool
        squash_relu_lambda:float=2 binary_data:bool future_seq_length:int32 lstm_future:LSTM*
        dec_conditional:bool future_conditional:bool decoder_copy_init_state:bool
        future_copy_init_state:bool relu_data:bool""",
}
_OWNERS = {"InitType": "Param", "DatasetType": "Data"}


def new_message(name: str) -> Message:
    """Return an empty `Model` or `Data` message."""
    from google.protobuf import message_factory

    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"config.{name}"))()


@functools.cache
def _pool() -> Any:
    """Return a pool of our own, which cannot clash with a `config_pb2` that the user imports."""
    from google.protobuf import descriptor_pb2, descriptor_pool

    file = descriptor_pb2.FileDescriptorProto(name="config.proto", package="config")
    messages = {name: file.message_type.add(name=name) for name in _MESSAGES}
    for name, values in _ENUMS.items():
        enum = messages[_OWNERS[name]].enum_type.add(name=name)
        for number, value in enumerate(values.split()):
            enum.value.add(name=value, number=number)
    for name, fields in _MESSAGES.items():
        for number, text in enumerate(fields.split(), start=1):
            _describe(messages[name].field.add(number=number), text)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def _describe(field: Any, text: str) -> None:
    declaration, _, default = text.partition("=")
    field.name, kind = declaration.removesuffix("*").split(":")
    field.label = field.LABEL_REPEATED if text.endswith("*") else field.LABEL_OPTIONAL
    if default:
        field.default_value = default
    if kind in _MESSAGES:
        field.type = field.TYPE_MESSAGE
        field.type_name = f".config.{kind}"
    elif kind in _ENUMS:
        field.type = field.TYPE_ENUM
        field.type_name = f".config.{_OWNERS[kind]}.{kind}"
    else:
        field.type = getattr(field, f"TYPE_{kind.upper()}")
