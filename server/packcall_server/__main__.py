"""The `packcall` command."""

from packcall_server._cli import commands


def main() -> None:
    commands.main(prog_name="packcall")


if __name__ == "__main__":
    main()
