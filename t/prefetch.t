#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use Test::More;
use Regent::Node::Prefetch::Gauge;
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

# A second of samples, with so many reads done and so many pending.
sub is_slow ($before, $reads, $pending) {
    my $gauge = Regent::Node::Prefetch::Gauge->new($before);
    $gauge->add(time => $_ / 20, reads => $reads * $_ / 20, pending => $pending) for 0 .. 20;
    return $gauge->is_slow;
}

ok is_slow(0,  700,  1), 'an applier that waits a millisecond for each read is helped';
ok is_slow(1,  2500, 4), 'and goes on being helped';
ok !is_slow(1, 5000, 1), 'on a fast disk, prefetch stands aside';
ok !is_slow(1, 0,    0), 'and when everything is cached';

done_testing;
