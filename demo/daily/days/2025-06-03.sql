-- An order is changed, one is cancelled, and one from yesterday is committed late.
update orders set amount = 50, updated_at = '2025-06-03 08:00' where id = 1;
delete from orders where id = 3;
insert into orders values (4, 1, 30, '2025-06-02 09:30');
