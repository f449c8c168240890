-- The shop gets a new column, and a customer moves.
alter table customers add column plan text;
update customers set city = 'Hull', plan = 'trade', updated_at = '2025-06-04 11:00' where id = 2;
insert into orders values (5, 2, 60, '2025-06-04 11:10');
