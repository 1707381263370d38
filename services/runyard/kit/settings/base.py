"""What all settings have in common."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, SecretStr, ValidationInfo, model_validator

from runyard.ext.text import suggest


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for key in values:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}{suggest(str(key), cls.model_fields)}")
        # A key with nothing after it, as when its entries are commented out, means the default.
        return {key: value for key, value in values.items() if value is not None}


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    folder: Path = info.context or Path()
    return folder / path.expanduser()


# A relative path is read from the folder of the configuration file.
ConfigPath = Annotated[Path, AfterValidator(_beside_config)]


def _one_line(secret: SecretStr) -> SecretStr:
    # A secret that was read from a file often ends in a line break.
    value = secret.get_secret_value().strip()
    if not (value.isascii() and value.isprintable()):
        raise ValueError("must be one line of ASCII text")
    return SecretStr(value)


HeaderValue = Annotated[SecretStr, AfterValidator(_one_line)]
