"""Errors in a site's data. The message stays at the site, and only the Fault may leave."""

from nucfl.errors import Code, Fault, InputError, NeedsSettingsError


def data_error(
    code: Code, message: str, key: str | None = None, columns: tuple[int, ...] = ()
) -> InputError:
    """`key` is the setting whose other values may mend the problem, if there is one."""
    kind = NeedsSettingsError if key else InputError
    return kind(message, public=Fault(code, key, columns))


def malformed(origin: object, problem: str, key: str | None = None) -> InputError:
    return data_error("malformed", f"{origin} {problem}", key)


def does_not_fit(origin: object, problem: str) -> InputError:
    """The data is sound, but the agreed schema cannot hold it."""
    return data_error("does-not-fit", f"{origin} {problem}")


def too_large(origin: object, limit: str, key: str | None = None) -> InputError:
    return data_error("unusable", f"{origin} is past the limit of {limit}. Use a part of it.", key)


class UnusableImageError(ValueError):
    """One file cannot serve as an image. The message follows the file's name in a list."""
