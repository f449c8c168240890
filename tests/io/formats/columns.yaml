# The cells of a column, any options, and either its type and values or what the error says.
# The separator is a semicolon unless one is given.
- {cells: ["0", " -7 ", "NA", "", "#N/A", "9223372036854775807"], type: integer, values: [0, -7, null, null, null, 9223372036854775807]}
- {cells: ["1", "2", "3", "2.5", "NaN", "1e3", ".5", "−1.5", "+0.25"], type: float, values: [1, 2, 3, 2.5, null, 1000, 0.5, -1.5, 0.25]}
- {cells: ["1.5", "-inf"], type: float, values: [1.5, -.inf]}
- {cells: ["0.30000000000000004", "0.10000000000000001", "2.500000000000000000e-01"], type: float, values: [0.30000000000000004, 0.1, 0.25]}
- {cells: ["1.200", "7", "1.234,5", "12,50-", "(3,25)"], type: float, values: [1200, 7, 1234.5, -12.5, -3.25]}
- {cells: ["1,200", "7", "1,234,567", "12,34,567"], type: integer, values: [1200, 7, 1234567, 1234567]}
- {cells: ["1 200", "1'300", "1\u00a0400"], type: integer, values: [1200, 1300, 1400]}
- {cells: ["1,200", "3,450", "0,125"], type: float, values: [1.2, 3.45, 0.125]}
- {cells: ["5", "6", "7", "1.200"], says: "line 5: column 'v' is ambiguous: '1.200'.*decimal:"}
- {cells: ["1.200"], options: {decimal: ","}, type: integer, values: [1200]}
- {cells: ["1.200"], options: {decimal: "."}, type: float, values: [1.2]}
- {cells: ["1.200"], separator: ",", type: float, values: [1.2]}
- {cells: ['"1,200"'], separator: ",", type: integer, values: [1200]}
- {cells: ["1.200"], separator: "\t", type: float, values: [1.2]}
- {cells: ["1,200"], separator: "\t", says: "decimal:"}
- {cells: ["True", "FALSE", "null"], type: boolean, values: [true, false, null]}
- {cells: ["", " ", ""], type: empty, values: [null, null, null]}
- {cells: ["", "", "", "", "NA", "", "4"], type: integer, values: [null, null, null, null, null, null, 4]}
- {cells: ["1", "-", "2", " ? "], options: {nulls: ["-", "?"]}, type: integer, values: [1, null, 2, null]}
- {cells: ["a", "-"], options: {nulls: ["-"]}, type: text, values: [a, null]}

# Text, exactly as it stands
- {cells: ["1", "2", "3", "007"]}
- {cells: ["1", "2", "3", "-07"]}
- {cells: ["1.5", "2", "3", "00.5"]}
- {cells: ["1", "2", "3", "+49"]}
- {cells: ["1", "2", "3", "9223372036854775808"]}
- {cells: ["1", "2", "3", "100000000000000000000"]}
- {cells: ["1", "2", "9007199254740993", "3", "4", "5", "1.5"]}
- {cells: ["1.5", "2", "3", "12345678901234567.89"]}
- {cells: ["1.5", "2", "3", "1e999"]}
- {cells: ["1.5", "2", "3", "1e-999"]}
- {cells: ["1.5", "2", "3", "2,5"]}
- {cells: ["1", "(2)"]}
- {cells: ["NA", "NA"]}
- {cells: ["NA", "NA", "NA", "DE"]}
- {cells: ["yes", "no"]}
- {cells: ["true", "1"]}
- {cells: ["1.2.10", "1.2.11"]}
- {cells: ["20-11-45"]}
- {cells: ["2024-01-02", "2024-01-03", "2024-02-30"]}
- {cells: ["2024-01-02", "2024-01-03", "24-01-04"]}
- {cells: ["25/03/2024", "03/25/2024"]}
- {cells: ["2024-01-02 10:00:00", "2024-01-02 10:00:00Z"]}
- {cells: ["2024-01-02 10:00:00", "2024-01-02 25:00:00"]}

# Dates
- {cells: ["2024-03-05", "2024/3/5", "5 Mar 2024", "05-MAR-24", "March 5th, 2024", "Tue, 5 March 2024", "5.3.2024"], type: date, values: [&d 2024-03-05, *d, *d, *d, *d, *d, *d]}
- {cells: ["03/05/2024", "03/05/24", "03/05/2024", "3/25/1999"], type: date, values: [*d, *d, *d, 1999-03-25]}
- {cells: ["01/01/2024", "02/02/2024"], type: date, values: [2024-01-01, 2024-02-02]}
- {cells: ["01/01/2024", "02/02/2024", "03/05/2024"], says: "line 4: column 'v' is ambiguous.*day-first"}
- {cells: ["03/05/2024"], options: {dates: month-first}, type: date, values: [*d]}
- {cells: ["05032024"], options: {dates: "%d%m%Y"}, type: date, values: [*d]}
- {cells: ["2024-03-05", "2024-03-05", "2024-03-05T09:30", "3/25/2024 12:05:01.5 AM"], type: timestamp, values: ["2024-03-05T00:00:00", "2024-03-05T00:00:00", "2024-03-05T09:30:00", "2024-03-25T00:05:01.500000"]}
- {cells: ["2024-03-05T09:00:00Z", "2024-03-05 09:00+02", "2024-03-05T23:00:00-0330"], type: timestamptz, values: ["2024-03-05T09:00:00+00:00", "2024-03-05T07:00:00+00:00", "2024-03-06T02:30:00+00:00"]}

# Declared types
- {cells: ["007", "+4", "2.0", "1e3", "NA"], declared: integer, values: [7, 4, 2, 1000, null]}
- {cells: ["1", "2", "3", "x"], declared: integer, says: "in.csv, line 5: 'x' in column 'v' does not fit integer"}
- {cells: ["1", "2.500"], separator: ",", declared: integer, says: "line 3: '2.500'"}
- {cells: ["1", "2", "3", "1.234,50"], declared: "decimal(6,2)", values: ["1.00", "2.00", "3.00", "1234.50"]}
- {cells: ["1.25"], declared: "decimal(6,1)", says: "does not fit decimal"}
- {cells: ["0.3333333333333333333333"], declared: float, values: [0.3333333333333333]}
- {cells: ["1", "NA"], declared: text, values: ["1", NA]}
- {cells: ["Yes", "0"], declared: boolean, values: [true, false]}
- {cells: ["20240305", "2024-03-05 00:00"], declared: date, values: [*d, *d]}
- {cells: ["2024-03-05 10:00"], declared: date, says: "does not fit date"}
- {cells: ["03/05/2024"], declared: date, says: day-first}
- {cells: ["25/03/2024", "03/25/2024"], declared: date, says: "contradict.*day-first"}
- {cells: [""], declared: date, values: [null]}
