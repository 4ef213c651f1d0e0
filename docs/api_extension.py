"""A Griffe extension that adds to api.md what mkdocstrings cannot read from the source."""

import inspect
import re
from pkgutil import resolve_name

import griffe

import separa

_SPHINX_ROLE = re.compile(r":(?:class|func|meth):`(?:separa\.)?(\w+)`")
_CITATION = re.compile(r"^\.\. (?=\[\d+\])", re.MULTILINE)
_CITATION_SUFFIX = re.compile(r"(?<=\[\d\])_")
_SEE_ALSO_SECTION = re.compile(r"(?<=^See Also\n--------\n)(?:.+\n?)+", re.MULTILINE)
_SEE_ALSO_ENTRY = re.compile(r"^(\S.*?) : ", re.MULTILINE)


class EstimatorExtension(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """Convert a docstring's Sphinx roles, citations and See Also entries to Markdown."""
        if obj.docstring:
            text = _SEE_ALSO_SECTION.sub(_format_see_also, obj.docstring.value)
            text = _CITATION_SUFFIX.sub("", _CITATION.sub("- ", text))
            obj.docstring.value = _SPHINX_ROLE.sub(_format_reference, text)

    def on_class_members(self, *, cls, **_):
        """Replace the fields of an ``@estimator`` class by its generated constructor."""
        if not any(d.callable_path.endswith(".estimator") for d in cls.decorators):
            return
        for name in [name for name, member in cls.members.items() if member.is_attribute]:
            cls.del_member(name)
        if cls.name in separa.__all__:
            signature = inspect.signature(resolve_name(cls.path).__init__)
            parameters = griffe.Parameters(*map(_convert_parameter, signature.parameters.values()))
            cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))


def _format_reference(match):
    name = match[1]
    return f"[`{name}`][separa.{name}]" if name in separa.__all__ else f"`{name}`"


def _format_see_also(section):
    return _SEE_ALSO_ENTRY.sub(lambda entry: f"- {_format_reference(entry)}: ", section[0])


def _convert_parameter(parameter):
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    kind = griffe.ParameterKind[parameter.kind.name.lower()]
    return griffe.Parameter(parameter.name, kind=kind, default=default)
