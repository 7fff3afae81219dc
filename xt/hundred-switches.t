#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use Test::More;
use Regent::Test::Scenario 'switches';

subtest 'MariaDB, file/position, semi-sync' => sub { switches(100, semisync => 1) };

subtest '8.4, GTID, semi-sync' => sub { switches(100, software => '8.4', gtid => 1, workers => 4, semisync => 1) };

done_testing;
