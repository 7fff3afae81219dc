#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use Test::More;
use Regent::Test::Scenario qw(relay_logs_only staggered_crash);

my %statements = (options => { binlog_format => 'STATEMENT' });

subtest '8.0, file/position, statements'     => sub { staggered_crash(software => '8.0', %statements) };
subtest '8.0, GTID, rows, parallel'          => sub { staggered_crash(software => '8.0', gtid    => 1, workers => 4) };
subtest '8.4, file/position, rows, parallel' => sub { staggered_crash(software => '8.4', workers => 4) };
subtest '8.4, GTID, statements'              => sub { staggered_crash(software => '8.4', gtid    => 1, %statements) };
subtest 'host lost: 8.0, file/position, parallel' => sub { relay_logs_only(software => '8.0', workers => 4) };
subtest 'host lost: 8.4, GTID, parallel' => sub { relay_logs_only(software => '8.4', gtid => 1, workers => 4) };

done_testing;
