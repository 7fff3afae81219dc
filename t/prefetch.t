#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use Test::More;
use Regent::Node::Prefetch::Statement;

sub parsed ($sql) { return [Regent::Node::Prefetch::Statement::parse($sql)] }

is_deeply parsed('UPDATE t SET a = f(1) WHERE id = 5'), [undef, 't', 'id = 5'], 'an update';
is_deeply parsed(q{/* app */ DELETE FROM `d`.`t` WHERE k IN (1, -2) AND s = 'a''; DROP' ORDER BY k LIMIT 1}),
    ['d', 't', q{k IN ( 1 , - 2 ) AND s = _utf8mb4 x'61273b2044524f50'}], 'a delete, whose string stays a string';
is_deeply parsed(q{UPDATE t SET s = ' WHERE x' WHERE id = 1}), [undef, 't', 'id = 1'], 'WHERE inside a string';
is_deeply parsed($_), [], "left alone: $_"
    for 'DELETE FROM t', 'DELETE FROM t WHERE id = f(1)', 'DELETE FROM t WHERE id = `f`(1)',
    'DELETE FROM t WHERE id = @v',
    'DELETE FROM t WHERE id IN (SELECT 1)', 'UPDATE t, u SET a = 1 WHERE t.a = u.a',
    'DELETE FROM t WHERE a = 1 /*! AND f() */',
    'DELETE FROM t WHERE a = NEXT VALUE FOR s', 'INSERT INTO t VALUES (1)';

done_testing;
