"""The base of every section of the configuration."""

from pydantic import BaseModel, ConfigDict


class Options(BaseModel):
    """Each field's docstring says what it does and why its default is what it is; the manual is made from them."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, hide_input_in_errors=True)
