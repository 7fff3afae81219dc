#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The last step of a rolling upgrade puts the old primary under a newer server. That is allowed, and never silent.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Case;

sub warnings_of ($box, @flags) { return $box->regent('switch', '--dry-run', '--json', @flags)->json->{warnings} }

sub found_by_check ($box) {
    return grep { $_->{code} eq 'older_follows_newer' } $box->regent('check', '--json')->json->{findings}->@*;
}

scenario 'both replicas are upgraded' => sub {
    my $box = cluster(software => '8.4', gtid => 1, each => { server1 => { software => '8.0' } });
    my ($primary, $winner, $other) = $box->databases;
    my $warning = qr/\Q$primary\E runs 8\.0\.\d+.* \Q$winner\E, which runs 8\.4\.\d+.*may stop.*Upgrade/;
    insert_rows($primary, 5);

    is_deeply [map { "@$_{qw(severity server)}" } found_by_check($box)], ["warning $primary"], 'check warns';
    is codes_in(warnings_of($box)), 'older_follows_newer', 'so does the plan';
    like $box->start_regent('switch', { input => "no\n" })->finish->stdout, qr/^Warning: +$warning.*\(yes\/NO\)/ms,
        'before the question, with both versions and what may break';

    my @check =
        ('masterha_master_switch', '--conf', $box->config, qw(--master_state=alive --interactive=0 --check_only));
    like $box->command(@check, '--orig_master_is_new_slave')->finish->stderr, qr/\[warning\] $warning/,
        q{MHA's command warns too};
    unlike $box->command(@check)->finish->stderr, $warning, 'unless the old primary is to follow nobody';

    my $monitor = $box->monitor;
    like $box->regent('switch', '--yes', '--at', '+1h')->stdout, $warning, 'scheduling warns';
    my $switch = $box->regent('switch', '--yes');
    is $switch->exit_code, 0, 'the switch goes ahead';
    like $switch->stdout, $warning, 'and warns without a question too';
    is codes_in($box->await_operation('switch')->{warnings}), 'older_follows_newer', 'as does its record';
    is_intact($box, primaries => [$winner], replicas => [$primary, $other], rows => 5);
};

scenario 'one replica is upgraded' => sub {
    my $box = cluster(software => '8.0', gtid => 1, ssh => 0, each => { server2 => { software => '8.4' } });
    my ($primary, $newer, $older) = $box->databases;
    is $box->regent('switch', '--dry-run', '--json')->json->{winner}, "$older", 'the older one is elected';
    is_deeply [warnings_of($box), found_by_check($box)], [[]], 'so there is nothing to warn of';
    is_deeply [map { $_->{server} } warnings_of($box, '--to', "$newer")->@*], ["$primary", "$older"],
        'asked for the newer one, the plan names each server that would follow it';

    $primary->crash;
    my $failover = $box->regent('failover', '--yes', '--to', "$newer");
    like $failover->stdout, qr/^Warning: +\Q$older\E runs 8\.0/m, 'and so does a failover';
};

done_testing;
