#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Scenario qw(relay_logs_only staggered_crash);

my %statements = (options => { binlog_format => 'STATEMENT' });

my @CASES = (
    ['8.0, file/position, statements',     \&staggered_crash, software => '8.0', %statements],
    ['8.0, GTID, rows, parallel',          \&staggered_crash, software => '8.0', gtid    => 1, workers => 4],
    ['8.4, file/position, rows, parallel', \&staggered_crash, software => '8.4', workers => 4],
    ['host lost: 8.4, GTID, parallel',     \&relay_logs_only, software => '8.4', gtid    => 1, workers => 4],
    in_full(
        ['8.4, GTID, statements', \&staggered_crash, software => '8.4', gtid => 1, %statements],
        ['host lost: 8.0, file/position, parallel', \&relay_logs_only, software => '8.0', workers => 4],
    ),
);

for my $case (@CASES) {
    my ($name, $play, %setup) = @$case;
    subtest $name => sub { $play->(%setup) };
}

done_testing;
