"""Run `npupack` as a user would."""

from click.testing import CliRunner

from pipeline.cli.main import main


def npupack(*args, status=0, env=None):
    """Runs the command in this process and holds it to an exit status. A traceback fails the test."""
    result = CliRunner().invoke(main, [str(arg) for arg in args], env=env, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
