"""Declares a stage's parameters as ROS parameters, with their descriptions and ranges."""

from collections.abc import Callable, Iterable
from dataclasses import Field, fields, replace
from typing import Any, TypeVar

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor, SetParametersResult
from rclpy.node import Node
from rclpy.parameter import Parameter

from kod_proposals.errors import USER_FACING_ERRORS, InputError, to_printable_line
from kod_proposals.nodes.rclpy_adapters import get_parameter_overrides
from kod_proposals.parameters import ParameterSection, describe_allowed_values
from kod_proposals.presets import resolve_parameter_name

SectionT = TypeVar("SectionT", bound=ParameterSection)


def declare_parameter_section(
    node: Node, section_type: type[SectionT], on_change: Callable[[SectionT], None]
) -> SectionT:
    """Declare the fields of `section_type` on `node`, and return their initial values.

    `on_change` is called between two frames with the values after each later change. It rejects a change by raising
    a user-facing error.
    """
    overrides = get_parameter_overrides(node)
    field_names = {field.name for field in fields(section_type)}
    section = section_type(**{name: value for name, value in overrides.items() if name in field_names})
    for field in fields(section_type):
        node.declare_parameter(field.name, getattr(section, field.name), _make_descriptor(field), ignore_override=True)
    _warn_about_unknown_names(node, overrides)

    def on_set_parameters(parameters: list[Parameter]) -> SetParametersResult:
        nonlocal section
        changes = {parameter.name: parameter.value for parameter in parameters if parameter.name in field_names}
        if changes:
            try:
                changed_section = replace(section, **changes)
                on_change(changed_section)
            except USER_FACING_ERRORS as error:
                return SetParametersResult(successful=False, reason=str(error))
            section = changed_section
        return SetParametersResult(successful=True)

    node.add_on_set_parameters_callback(on_set_parameters)
    return section


def _warn_about_unknown_names(node: Node, names: Iterable[str]) -> None:
    """Warn instead of failing, because a wildcard in a parameter file also matches other packages' nodes."""
    for name in names:
        if node.has_parameter(name) or "." in name:
            continue
        try:
            resolve_parameter_name(name)
        except InputError as error:
            node.get_logger().warning(to_printable_line(error))


def _make_descriptor(field: "Field[Any]") -> ParameterDescriptor:
    descriptor = ParameterDescriptor(
        description=field.metadata["help"],
        additional_constraints=describe_allowed_values(field),
        read_only=field.metadata.get("fixed", False),
        dynamic_typing=True,  # The section validates types itself, and accepts 1 for 1.0.
    )
    if value_range := field.metadata.get("range"):
        minimum, maximum = value_range
        if field.type is int:
            descriptor.integer_range = [IntegerRange(from_value=minimum, to_value=maximum, step=1)]
        else:
            descriptor.floating_point_range = [FloatingPointRange(from_value=float(minimum), to_value=float(maximum))]
    return descriptor
