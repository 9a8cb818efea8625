"""Commands that run the service and admit callers to it."""

import os
from pathlib import Path
from typing import Annotated

import typer

from warptune.cli import show
from warptune.cli.options import Json
from warptune_schemas.fleet import Scope
from warptune_schemas.job import Target

WorkerArch = Annotated[str | None, typer.Option(help="Use only devices of this arch; cpu ignores the GPUs.")]

token = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Manage tokens, on the database's host."
)


def serve(
    host: Annotated[str | None, typer.Option(help="Address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: 8000.")] = None,
    worker: Annotated[bool, typer.Option(help="Run a worker for each local GPU, or for the CPU.")] = True,
    arch: WorkerArch = None,
    api_only: Annotated[
        bool,
        typer.Option(
            "--api-only", help="Only answer requests; another server on the database runs the jobs."
        ),
    ] = False,
    cluster_port: Annotated[int | None, typer.Option(min=0, max=65535, help="Where workers connect.")] = None,
    tls_cert: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="Serve HTTPS.")] = None,
    tls_key: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The certificate's key.")
    ] = None,
) -> None:
    """Run the REST API, the web pages and the scheduler."""
    from warptune_service import server
    from warptune_service.settings import Settings

    settings = Settings.from_env(
        host=host, port=port, cluster_port=cluster_port, tls_cert=tls_cert, tls_key=tls_key
    )
    server.serve(settings, worker=worker, arch=Target(arch=arch).arch, api_only=api_only)


def worker(
    server: Annotated[str, typer.Option(envvar="WARPTUNE_SERVER", metavar="URL", help="The server to join.")],
    secret: Annotated[
        str | None,
        typer.Option(
            "--token", metavar="TOKEN", help="Of scope worker. WARPTUNE_TOKEN keeps it out of `ps`."
        ),
    ] = None,
    arch: WorkerArch = None,
) -> None:
    """Lend this host's GPUs, or its CPU, to a server."""
    if not (secret := secret or os.environ.get("WARPTUNE_TOKEN")):
        raise typer.BadParameter(
            "joining needs a token: run `warptune token create --scope worker` on the server's host, "
            "and set WARPTUNE_TOKEN here"
        )
    from warptune_service.fleet.worker import run_worker

    run_worker(server if "://" in server else f"http://{server}", secret.strip(), arch=Target(arch=arch).arch)


@token.command()
def create(
    scope: Annotated[Scope, typer.Option(help="What the token allows.")],
    name: Annotated[str, typer.Option(help="Who it is for.")] = "",
) -> None:
    """Print a new token. It cannot be shown again."""
    from warptune_service.service import Service

    with Service() as service:
        print(service.create_token(scope, name))
        show.note(f"This token is valid for servers that use the database {service.store.database}.")


@token.command("list")
def list_(as_json: Json = False) -> None:
    """List the tokens, without their secrets."""
    from warptune_service.service import Service

    with Service() as service:
        found = service.tokens()
    if as_json:
        show.print_json(found)
        return
    rows = [
        (
            item.id,
            item.scope,
            item.name,
            show.moment(item.created_at),
            item.revoked_at and show.moment(item.revoked_at),
        )
        for item in found
    ]
    show.print_table(["id", "scope", "name", "created", "revoked"], rows)


@token.command()
def revoke(which: Annotated[str, typer.Argument(metavar="TOKEN", help="A token, or its id.")]) -> None:
    """Refuse a token from now on."""
    from warptune_service.service import Service

    with Service() as service:
        print(f"Revoked {service.revoke_token(which).id}.")
