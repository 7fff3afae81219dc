#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Rolls under load, on each server and as an upgrade. It prints the clients' longest pause.

use lib 't/lib';
use Test::More;
use Time::HiRes 'time';
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Roll qw(make_restartable supervise);

for my $case (['mariadb', 'mariadb'], ['8.4', '8.4'], ['8.0', '8.4']) {
    my ($from, $to) = @$case;
    scenario "a roll from $from to $to" => sub {
        my $box = make_restartable(cluster(software => $from, gtid => 1, settings => { semisync => 1 }));
        my ($primary, $second, $third) = $box->databases;
        $box->monitor;
        wait_until 'semi-sync is in force', sub { status_of($box)->{guarantees}{fence} };
        my $writer  = $box->writer(2, pause => 0.005);
        my $upgrade = sub ($database) { $database->software(Regent::Test::Software->find($to)) };
        $writer->await_acks(10);

        my ($began, $roll) = (time, $box->start_regent('roll', '--yes'));
        is_deeply [supervise($box, $roll, $upgrade)], [$second, $third, $primary], 'each server is restarted';
        is $roll->exit_code, 0, 'to the end' or diag $roll->output;
        is_deeply [map { $_->{kind} } grep { $_->{winner} } $box->history], ['switch'], 'with one switch';
        like $_->value('SELECT VERSION()'), qr/\Q$to\E/i, "$_ runs $to" for $box->databases;
        is_intact($box, writer => $writer, primaries => [$primary, $second], replicas => [$primary, $third]);
        ok wait_until('status is green', sub { status_of($box)->{ok} }), 'and the cluster is ready';
        diag sprintf '%s to %s: %.1f s, longest pause %.3f s, %d made ackers anew', $from, $to, time - $began,
            $writer->longest_gap($began), scalar $box->history('semisync');
    };
}

done_testing;
