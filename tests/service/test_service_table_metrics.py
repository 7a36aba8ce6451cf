from watched import Metrics

from tabular import fields, rows


def test_tables_are_counted_without_their_names(guarded, owner):
    for name, count in (("secret/a", 2), ("secret/b", 3)):
        table = owner.table(name, fields(), 4)
        table.extend(rows(range(count)))
        table.reader("secret")
    with guarded.http() as client:
        metrics = Metrics(client)
        assert "secret" not in client.get("/metrics").text
    assert (metrics("tables"), metrics("table_rows")) == (2, 5)
    assert metrics("table_greatest_lag_rows") == 3
