# A file, any options, and either its table or what the error says.
- {name: clean, csv: "name,n\nJosé,1\nZoë,2\n", table: &clean [[name, n], [José, 1], [Zoë, 2]]}
- {name: semicolons, csv: "name;n\nJosé;1\nZoë;2", table: *clean}
- {name: tabs and CRLF, csv: "name\tn\r\nJosé\t1\r\nZoë\t2\r\n", table: *clean}
- {name: pipes and CR, csv: "name|n\rJosé|1\rZoë|2\r", table: *clean}
- {name: mixed line ends, csv: "name,n\r\r\nJosé,1\rZoë,2\n", table: *clean}
- {name: a sep line, csv: "sep=^\r\nname^n\r\nJosé^1\r\nZoë^2\r\n", table: *clean}
- {name: a given separator, csv: "name§n\nJosé§1\nZoë§2\n", options: {separator: §}, table: *clean}
- {name: aligned by spaces, csv: "name   n\n José  1 \n\"Zoë\"  2\n", options: {separator: space}, table: *clean}
- {name: spaces after separators, csv: "n, name\n1, \"Lee, Ann\"\n2, Bo\n", table: [[n, name], [1, "Lee, Ann"], [2, Bo]]}
- {name: spaces in text stay, csv: "n,name\n1, Ann \n", table: [[n, name], [1, " Ann "]]}
- {name: everything quoted, csv: "\"k\",\"n\"\n\"a\",\"1\"\n\"\",\"2\"\n\"\",\"\"\n", table: [[k, n], [a, 1], [null, 2]]}
- {name: rows without values, csv: "\n \nname,n\n\nJosé,1\n , \n,,,\nZoë,2\n\n", table: *clean}
- {name: separators at line ends, csv: "name,n,,\nJosé,1,,\nZoë,2,,\n", table: *clean}
- {name: separators at the ends of rows only, csv: "name,n\nJosé,1,\nZoë,2,\n", table: *clean}
- {name: UTF-8 with a mark, csv: "name,n\nJosé,1\nZoë,2\n", saved: utf-8-sig, table: *clean}
- {name: UTF-16, csv: "name\tn\r\nJosé\t1\r\nZoë\t2\r\n", saved: utf-16, table: *clean}
- {name: UTF-16 big end first, csv: "\uFEFFname,n\nJosé,1\nZoë,2", saved: utf-16-be, table: *clean}
- {name: Windows-1252, csv: "t [°C];µ\n1,5;€\n", saved: cp1252, table: [["t [°C]", µ], [1.5, €]]}
- {name: UTF-8 that is also Windows-1252, csv: "k;price\na;12,50 €\n", table: [[k, price], [a, "12,50 €"]]}
- {name: a given encoding, csv: "市\n東京\n", saved: euc_jp, options: {encoding: euc_jp}, table: [[市], [東京]]}
- {name: a wrong encoding, csv: "k\na\né\n", saved: cp1252, options: {encoding: utf-8}, says: "line 3.*encoding:"}
- {name: another alphabet, csv: "имя,город\nИван,Москва\n", saved: cp1251, says: "encoding:"}
- {name: UTF-16 without a mark, csv: "k,n\na,1\n", saved: utf-16-le, says: "encoding:"}
- {name: empty, csv: "", says: in.csv is empty}
- {name: only separators, csv: ";;\n;;\n", says: in.csv is empty}
- {name: only a header, csv: "k,n", table: [[k, n]]}

# Above the header
- {name: a title, csv: "Stock\nname,n\nJosé,1\nZoë,2\n", table: *clean}
- {name: a title with a comma, csv: "Stock, March 2024\nname,n\nJosé,1\nZoë,2\n", table: *clean}
- {name: a title with an open quote, csv: "\"Stock\n\nname;n\nJosé;1\nZoë;2\n", table: *clean}
- {name: a padded title, csv: "Stock,\n2024-03-01,\nname,n\nJosé,1\nZoë,2\n", table: *clean}
- {name: a title above words, csv: "Staff\nname,town\nAnn,Rome\n", table: [[name, town], [Ann, Rome]]}
- {name: a title above a header alone, csv: "Stock\n\nname,n\n", table: [[name, n]]}
- {name: skip, csv: "a,b,c\n1,2,3\nname,n\nJosé,1\nZoë,2\n", options: {skip: 2}, table: *clean}
- {name: skip of none, csv: "Stock,\nk,n\na,1\n", options: {skip: 0}, table: [[Stock, column_2], [k, n], [a, "1"]]}
- {name: skip past the end, csv: "k\n1\n", options: {skip: 9}, says: "empty below"}
- name: a statistical table, with a footnote
  csv: "Table 2: People,,\n\"Thousands, rounded\",,\n,,\nArea,2022,2023\nNorth,\"1,204\",990\nSouth,87,\n,,\nSource: census,,\n"
  table: [[Area, "2022", "2023"], [North, 1204, 990], [South, 87, null]]
- name: headings above the header
  csv: ",Men,,Women,\nAge,n,pct,n,pct\nyoung,1,2,3,4\n"
  table: [[Age, Men n, Men pct, Women n, Women pct], [young, 1, 2, 3, 4]]
- name: a bank's preamble
  csv: "Konto;DE00 1234\nSaldo;1.234,56\nVon;01.03.2024;Bis;31.03.2024\n\nTag;Text;Art;Betrag;Cur\n04.03.2024;Miete, März;Last;-1.200,00;EUR\n"
  table: [[Tag, Text, Art, Betrag, Cur], [2024-03-04, "Miete, März", Last, -1200.0, EUR]]
- {name: labels above the header, csv: "Account:,12\nday,text,n\n2024-01-02,a,1\n", table: [[day, text, n], [2024-01-02, a, 1]]}
- {name: a title and a label, csv: "Report;;\nMade;2024-01-01;\nk;n;m\na;1;2\n", table: [[k, n, m], [a, 1, 2]]}
- {name: a preamble as wide as the table, csv: "Account,12\nOwner,Bo\n\nname,n\nJosé,1\nZoë,2\n", table: *clean}
- {name: comments, csv: "# logger 7, rev B\n# gain,2,3,4\n#\nname,n\nJosé,1\nZoë,2\n", table: *clean}
- {name: a comment as wide as the table, csv: "# gain,2\nname,n\nJosé,1\nZoë,2\n", table: *clean}
- {name: a header among the comments, csv: "# logger 7\n# t,v\n0,1.5\n", table: [[t, v], [0, 1.5]]}
- {name: an instrument's sections, csv: "[Setup]\nRate\t10\nUnit\tV\n[Data]\nt\ta\tb\tc\n0\t1.250\t2\t3\n", table: [[t, a, b, c], [0, 1.25, 2, 3]]}
- {name: columns of numbers, csv: "# run 4\n# t  v\n 0.0  1.5\n10.5  2.0\n", table: [[t, v], [0.0, 1.5], [10.5, 2.0]]}
- {name: a column named by a hash, csv: "#,name\n1,Ann\n", table: [["#", name], [1, Ann]]}
- {name: rows that begin with a hash, csv: "#id,name\n#1,Ann\n#2,Bo\nx,Cy\n", table: [["#id", name], ["#1", Ann], ["#2", Bo], [x, Cy]]}
- {name: a first column in percent, csv: "% done,name\n5,Ann\n", table: [["% done", name], [5, Ann]]}

# Headers
- {name: an unnamed index, csv: ",town\na,Rome\nb,Oslo\n", table: [[column_1, town], [a, Rome], [b, Oslo]]}
- {name: an unnamed last column, csv: "name,\nAnn,x\nBo,y\n", table: [[name, column_2], [Ann, x], [Bo, y]]}
- {name: dates for names, csv: "k,2024-01-01,2024-01-02\na,1,2\n", table: [[k, "2024-01-01", "2024-01-02"], [a, 1, 2]]}
- {name: no header, csv: "2024-01-02,1.5\n2024-01-03,2.5\n", says: "line 1.*header: false"}
- {name: no header as told, csv: "a,1\nb,2\n", options: {header: false}, table: [[column_1, column_2], [a, 1], [b, 2]]}
- {name: given names, csv: "José,1\nZoë,2\n", options: {header: [name, n]}, table: *clean}
- {name: numbers for names as told, csv: "0.5,1.5\n1,2\n", options: {header: true}, table: [["0.5", "1.5"], [1, 2]]}
- {name: one column, csv: "who\nAnn Lee\nBo; Jr\nCy; Sr\n", table: [[who], [Ann Lee], [Bo; Jr], [Cy; Sr]]}
- {name: lists in cells, csv: "id,tags\n1,a;b;c\n2,d;e;f\n", table: [[id, tags], [1, a;b;c], [2, d;e;f]]}
- {name: commas in names and numbers, csv: "k;size, m\na;1,5\n", table: [[k, "size, m"], [a, 1.5]]}

# Rows
- {name: short rows, csv: "a,b,c\n1\n2,3\n", table: [[a, b, c], [1, null, null], [2, 3, null]]}
- {name: too many cells, csv: "k,v\n1,2\n\n3,4,5\n6,7\n", says: "in.csv, line 4: 3 values.*'5'"}
- {name: a cell beyond an empty one, csv: "k,v\n1,2\n3,4,,5\n", says: line 3}
- {name: every row too long, csv: "k,v\na,b,c\nd,e,f\n", says: line 2}
- {name: a tab after a closing quote, csv: "k,n\n\"a\"\t,\"-1,099.5\"\t\nb,2\n", table: [[k, n], [a, -1099.5], [b, 2.0]]}
- {name: long rows do not change the separator, csv: "k;n;v\na;1,5;\"x\";\"y\"\nb;2,5;\"x\";\"y\"\nc;3,5;\"x\"\n", says: 'line 2: 4 values.*`skip: 1` and `header: ."k", "n", "v", "column_4"'}
- {name: a second table, csv: "k,v\n1,2\n\na,b,c\n1,2,3\n4,5,6\n", says: "line 4.*skip:"}
- {name: a second table below a list, csv: "k,n\na,1\nb,2\nc,3\n\np,q,r\nx,y,1\n", says: "line 6.*skip:"}
- {name: a short first table, csv: "k,n\na,1\n\np,q,r\nx,y,1\n", says: "line 4.*skip:"}
- {name: a first table of dates, csv: "Who,Born\nAnn,2001-01-02\nBo,2002-03-04\n\nP,Q,R\nx,y,1\n", says: "line 5.*skip:"}
- {name: a first table of words, csv: "Who,Town\nAnn,Rome\nBo,Oslo\nCy,Bern\n\nP,Q,R\nx,y,1\n", says: "line 6.*skip:"}
- {name: a first table below a title, csv: "Sums\nWho,N\nAnn,1\nBo,NA\nCy,2\n\nP,Q,R\nx,y,1\n", says: "line 7.*skip:"}
- {name: a first table of one column, csv: "who\nAnn\nBo\n\np,q\nx,1\n", says: "line 5.*skip:"}
- {name: a first table of one row, csv: "Who,N\nAnn,1\n\nP,Q,R\nx,y,1\n", says: "line 4.*skip: 3"}
- {name: one column with stray commas, csv: "Address\nHigh St\nLow Rd,Hull\nMid Rd,Ely\n", says: line 3}
- {name: settings above readings, csv: "Operator,Lee\nRate,10\nGain,2\n\nT,V\n0,1.5\n", table: [[T, V], [0, 1.5]]}
- name: a row with a remark is no header
  csv: "Report\nWho,N,\nAnn,1,\nBo,none,late\nCy,2,3\n"
  table: [[Who, N, column_3], [Ann, "1", null], [Bo, none, late], [Cy, "2", "3"]]
- {name: pipes in names and cells, csv: "k,n|m\n|x,1\n'|y,2", table: [[k, n|m], ["|x", 1], ["'|y", 2]]}
- {name: a semicolon within quotes, csv: "k,a;b,2024\n1,false,\";x\"\"\"", table: [[k, a;b, "2024"], [1, false, ';x"']]}
- {name: two numbers in the only column, csv: "a b\n1.5 2.5", table: [[a b], [1.5 2.5]]}
- {name: addresses, csv: "home street no\n12 St. 4\n7 Rd. 9\n", table: [[home street no], [12 St. 4], [7 Rd. 9]]}
- {name: one column of a TSV, csv: "Pair\nx,y\nz,w\n", options: {format: tsv}, table: [[Pair], ["x,y"], ["z,w"]]}
- {name: commas named TSV, csv: "name,n\nJosé,1\nZoë,2\n", options: {format: tsv}, table: *clean}
- {name: single spaces in a log, csv: "t v\n0.5 1.5\n", options: {format: dat}, table: [[t, v], [0.5, 1.5]]}
- {name: quotes within a word, csv: "k,v\n1,\"a\"b\"c\"\n2,\"1\"2\"3\"\n", table: [[k, v], [1, '"a"b"c"'], [2, '"1"2"3"']]}
- {name: lists in the only column, csv: "tags\na|b\nc|d\n", table: [[tags], [a|b], [c|d]]}
- {name: a space in the only column, csv: "net price\n1 200.5\n", table: [[net price], [1200.5]]}
- {name: a DOS end mark, csv: "name,n\r\nJosé,1\r\nZoë,2\r\n\x1a", table: *clean}
- {name: commas in the only column, csv: "who\nLee, Ann\nDoe, Bo\n", says: line 2}
- {name: lines in a cell count, csv: "k,v\n1,\"a\nb\nc\"\n2,3,4\n", says: line 5}
- {name: lines in a cell, csv: "k,v\r\n1,\"a\r\n\r\nb,\"\"c\"\"\nd\"\r\n2,e\r\n", table: [[k, v], [1, "a\r\n\r\nb,\"c\"\nd"], [2, e]]}
- {name: an open quote, csv: "k,v\n1,a\n2,\"b\n3,c\n", says: "line 3: a quote"}
- {name: an open quote before a quoted cell, csv: "k,v\n1,\"a\n2,b\n3,\"c\"\n", says: "line 2: a quote"}
- {name: an open quote in the header, csv: "k,\"v\n1,2\n", says: "line 1: a quote"}
- {name: inch marks, csv: "k,v\n1,3\" pipe\n\n2,5\" by 6\"\n", table: [[k, v], [1, 3" pipe], [2, 5" by 6"]]}
- {name: quotes that are not doubled, csv: "k,v\n1,\"a \"b\" c\"\n2,\"Big\" Joe\n", table: [[k, v], [1, '"a "b" c"'], [2, '"Big" Joe']]}
- {name: text that looks compressed, csv: "k,v\nx^2,1\nx^3,2\n", table: [[k, v], [x^2, 1], [x^3, 2]]}
- {name: backslashes before quotes, csv: "k,v\n1,\"5\\\"\"\n2,\"a \\\"b\\\", c\\\\\"\n", table: [[k, v], [1, 5"], [2, 'a "b", c\']]}
- {name: a backslash that ends a cell, csv: "k,v\n\"C:\\\",\"D:\\\"\n", table: [[k, v], ['C:\', 'D:\']]}
- {name: NA among numbers and so among text, csv: "k,iso,n\nNA,NA,NA\n\"NA\",DE,1\nAnn,FR,2\n", table: [[k, iso, n], [null, NA, null], [NA, DE, 1], [Ann, FR, 2]]}

# The body first
- {name: a wider title, csv: "Scan,No 4 on Monday, March 4\nnm,level\n400,9.5\n401,9.0\n", table: [[nm, level], [400, 9.5], [401, 9.0]]}
- {name: a wider block, csv: "Station,Lat,Lon\nHill,40.5,-8.5\nHour,Temp\n0,1.5\n1,2.5\n", table: [[Hour, Temp], [0, 1.5], [1, 2.5]]}
- {name: a row of odd cells is data, csv: "k,n,note\nBo,none\nCy,2\nDi,3\n", table: [[k, n, note], [Bo, none, null], [Cy, "2", null], [Di, "3", null]]}
- {name: words in a first row do not join the header, csv: "k,a,b\nx,low,high\ny,1,2\n", table: [[k, a, b], [x, low, high], [y, "1", "2"]]}
- {name: header rows as told, csv: "k,Jan\n,plan\na,x\n", options: {header_rows: 2}, table: [[k, Jan plan], [a, x]]}
- {name: one header row as told, csv: "k,n\n,kg\na,1\n", options: {header_rows: 1}, table: [[k, n], [null, kg], [a, "1"]]}
- {name: a single cell below the header, csv: "id,n,x\n,pending,\n2,5,3\n3,6,4\n", table: [[id, n, x], [2, 5, 3], [3, 6, 4]]}
- {name: ditto marks, csv: &ditto "k,v,n\na,x,1\nb,\",2\nc,\",3\n", says: "line 3: .*line 4.*`multiline: false`"}
- {name: ditto marks as rows, csv: *ditto, options: {multiline: false}, table: [[k, v, n], [a, x, 1], [b, '"', 2], [c, '"', 3]]}
- {name: ditto marks as one cell, csv: *ditto, options: {multiline: true}, table: [[k, v, n], [a, x, 1], [b, ",2\nc,", 3]]}
- {name: ditto marks among words, csv: "k,v,w\na,x,y\nb,\",z\nc,\",q\n", says: "line 3: .*line 4.*`multiline: false`"}
- {name: an address of two lines, csv: "k,v\na,\"High St\nHull, UK\"\n", table: [[k, v], [a, "High St\nHull, UK"]]}
- {name: a letter, csv: "text,kind\n\"Hi team,\n\nSee you\",mail\n", table: [[text, kind], ["Hi team,\n\nSee you", mail]]}
- {name: a quote that stays open, csv: "k,n\n\"a,b\",1\n\"c,2", options: {multiline: false}, table: [[k, n], ["a,b", 1], ['"c', 2]]}
- {name: units, csv: "t,rain\ns,mm\n1,2\n", table: [[t, rain], [1, 2]]}
- {name: a code for a missing value is no unit, csv: "k,n\nAUS,m\nBEL,2\n", table: [[k, n], [AUS, m], [BEL, "2"]]}
- {name: no header and a gap, csv: "1,ann,\n2,bo,5\n", says: "header: false"}
- {name: no header and mail addresses, csv: "Ann,ann@a.org\nBo,bo@b.de\n", says: "header: false"}
- {name: no header and codes, csv: "A-17,nail\nA-204,screw\n", says: "header: false"}
- {name: no header and a word that recurs, csv: &towns "Ann,Rome\nBo,Oslo\nCy,Rome\n", says: "header: false"}
- {name: no header and sorted twins, csv: "a,x\na,x\na,x\nb,y\nb,y\n", says: "header: false"}
- {name: a name that recurs as told, csv: *towns, options: {header: true}, table: [[Ann, Rome], [Bo, Oslo], [Cy, Rome]]}
- {name: joined files of words, csv: "\uFEFFk,v\na,b\n\uFEFFk,v\nc,d\n", table: [[k, v], [a, b], [c, d]]}
- {name: a list of fields, csv: "name,type\nid,int\nname,text\n", table: [[name, type], [id, int], [name, text]]}
- {name: no header and years, csv: "ann,1990,2001\nbo,1985,1999\n", says: "header: false"}

# Below the body
- {name: a total, csv: "name;n\nJosé;1\nZoë;2\nGesamt;3", table: *clean}
- {name: a total with a mean, csv: "k;n;x\na;1;1,5\nb;2;2,5\nTotal;3;2,0\n", table: [[k, n, x], [a, 1, 1.5], [b, 2, 2.5]]}
- {name: a total that is off, csv: "k,n\na,1\nb,2\nTotal,4\n\nSource: us\n", says: "line 4.*`footer: 2`.*`odd_rows: keep`"}
- {name: a footer as told, csv: "name,n\nJosé,1\nZoë,2\nAll,3\n\nx\n", options: {footer: 2}, table: *clean}
- {name: a mean below a total, csv: "k,n\na,5\nb,7\nTotal,12\nAverage,6\n", says: "line 5 stands below the total.*`footer: 1`.*`odd_rows: keep`"}
- {name: a firm called Total, csv: "k,n\na,5\nb,7\nTotal,9\nc,6\n", table: [[k, n], [a, 5], [b, 7], [Total, 9], [c, 6]]}
- {name: a total without a label, csv: "k,n\na,1\nb,2\nc,4\n,7\n", says: "line 5 holds the sums.*`footer: 1`.*`footer: 0`"}
- {name: the margin of a pivot table, csv: "k,n\na,1\nb,2\nc,4\nAll,7\n", says: "line 5 holds the sums"}
- {name: a last row without a label, csv: "k,n\na,1\nb,2\nc,4\n,8\n", table: [[k, n], [a, 1], [b, 2], [c, 4], [null, 8]]}
- {name: no footer as told, csv: "k,n\na,1\nTotal,1\n", options: {footer: 0}, table: [[k, n], [a, 1], [Total, 1]]}
- {name: a footer longer than the file, csv: "k,n\na,1\n", options: {footer: 2}, says: fewer rows}
- {name: a last row with only a name, csv: "k,n\na,1\nAnn Lee,\n", table: [[k, n], [a, 1], [Ann Lee, null]]}
- {name: cut off, csv: "k,v,n\na,b,1\nc,d", says: "line 3.*cut off.*footer: 1"}
- {name: a last row that reads like a remark, csv: "k,n\na,1\nRe: Cy,\n", table: [[k, n], [a, 1], ["Re: Cy", null]]}
- {name: numbered footnotes, csv: "k,a,b\nx,1,2\n\nFootnotes:\n1,These are final\n", table: [[k, a, b], [x, 1, 2]]}
- {name: a balance, csv: "day;k;n\n2024-03-01;a;1\n2024-03-02;b;2\n\nSaldo;;9\n", table: [[day, k, n], [2024-03-01, a, 1], [2024-03-02, b, 2]]}

# As services and instruments write them
- {name: a place above its weather, csv: "lat,lon,zone\n52.5,13.4,GMT\n\nhour,temp\n0,5.1\n1,4.9\n", table: [[hour, temp], [0, 5.1], [1, 4.9]]}
- {name: two rows about the values, csv: "t,air,rh\ns,Deg C,%\n,Avg,Smp\n0,1.5,80\n1,1.5,81\n", table: [[t, air, rh], [0, 1.5, 80], [1, 1.5, 81]]}
- {name: units among the comments, csv: "#YY  DIR WSPD\n#yr  deg m/s\n2024 120 5.0\n", table: [["#YY", DIR, WSPD], [2024, 120, 5.0]]}
- {name: column levels from pandas, csv: ",A,A,B,B\n,x,y,x,y\nk,,,,\na,1,2,3,4\n", table: [[k, A x, A y, B x, B y], [a, 1, 2, 3, 4]]}
- {name: a separator of two characters, csv: "name::n\nJosé::1\nZoë::2\n", table: *clean}
- {name: a long separator beside its parts and quotes, csv: "k~~v\na~b~~\"c~~d\"\ne~~f\n", options: {separator: "~~"}, table: [[k, v], [a~b, c~~d], [e, f]]}
- {name: two pipes, csv: "name||n\nJosé||1\nZoë||2\n", table: *clean}
- {name: an empty column between pipes, csv: "a||b|c\nx||y|1\n", table: [[a, column_2, b, c], [x, null, y, 1]]}
- {name: fixed widths, csv: "ID   NAME        AMT\n001  Ann Lee     100\n002  Bo           25\n003  Cy van Dyk\n", table: &lined [[ID, NAME, AMT], ["001", Ann Lee, 100], ["002", Bo, 25], ["003", Cy van Dyk, null]]}
- {name: fixed widths below a title and a ruler, csv: "The list of all that is due\n\nID  NAME         AMT\n--- ----------   ---\n001 Ann Lee      100\n002 Bo            25\n003 Cy van Dyk\n", table: *lined}
- {name: given widths, csv: "ID NAME      AMT\n001Ann Lee   100\n002Bo         25\n003Cy van Dyk\n", options: {widths: [3, 10, 3]}, table: *lined}
- {name: more than the widths, csv: "a b\nx y\nx yzz\nx y\n", options: {widths: [2, 1]}, says: "line 3.*widths:"}
- {name: a column of text with runs of spaces, csv: "note\nfine.  Thanks\nall is well here.  Bye\nno\n", table: [[note], [fine.  Thanks], [all is well here.  Bye], ["no"]]}
