"""The `ebbtide` command."""


def main() -> None:
    import sys

    from ebbtide.cli.commands import app
    from ebbtide.model.errors import EbbtideError

    try:
        app(prog_name="ebbtide")
    except (EbbtideError, ValueError, OSError) as error:
        sys.exit(f"ebbtide: {error}")
