#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Scenario 'switches';

my @CASES = (
    ['MariaDB, file/position, semi-sync', 3, semisync => 1],
    ['MariaDB, a semi-sync pair',         2, gtid     => 1,     semisync => 1, size     => 2],
    ['8.0, GTID, semi-sync',              3, software => '8.0', gtid     => 1, semisync => 1],
    ['8.4, file/position, two acks',      3, software => '8.4', semisync => 2, workers  => 4],
    in_full(
        ['MariaDB, GTID',      3, gtid     => 1,     workers => 4],
        ['8.0, file/position', 3, software => '8.0', workers => 4],
        ['8.4, GTID',          3, software => '8.4', gtid    => 1, workers => 4],
    ),
);

for my $case (@CASES) {
    my ($name, $count, %setup) = @$case;
    subtest $name => sub { switches($count, %setup) };
}

done_testing;
