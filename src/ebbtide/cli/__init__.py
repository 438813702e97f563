"""The `ebbtide` command."""


def main() -> None:
    import gc
    import sys

    gc.disable()  # Imports make no garbage, and looking for some takes a tenth of a listing's time.
    from ebbtide.api.logs import printable
    from ebbtide.cli.commands import app
    from ebbtide.model.errors import EbbtideError

    gc.freeze()
    gc.enable()
    try:
        app(prog_name="ebbtide")
    except (EbbtideError, ValueError, OSError) as error:
        sys.exit("\n".join(map(printable, f"ebbtide: {error}".split("\n"))))
    finally:
        gc.freeze()  # Nor is there any use in collecting on the way out.
