def test_rows_with_values_above_the_header_are_reported_once(project, caplog):
    project.write("bank.csv", "Account:,1234\nBalance:,10.50\n\nday,payee,amount\n2024-01-31,Ann,5\n")
    assert project.result("- read: bank.csv")["payee"].tolist() == ["Ann"]
    assert caplog.messages == [
        "bank.csv, line 4 was taken for the header, and the 2 rows above it were passed over; `skip:` settles it"
    ]


def test_a_mere_title_and_a_given_skip_are_not(project, caplog):
    project.write("titled.csv", "Sales\n\nday,amount\n2024-01-31,5\n")
    project.result("- read: titled.csv\n- read: {path: titled.csv, skip: 2}")
    assert not caplog.messages
