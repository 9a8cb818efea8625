"""A job keeps the vendor's time while it runs."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("vendor_latency_us", sa.Double(), nullable=True))
