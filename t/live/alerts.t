#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# What a pager gets.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Case;

sub with_pager ($box, %settings) {
    my $file = $box->directory->child('pager')->touch;
    my $note = qq{echo "\$REGENT_ALERT_STATE \$REGENT_ALERT_KEY \$3 \$4" >> $file};
    return $box->write_config($box->hook(alert_script => $note), %settings);
}

sub pages ($box) { return $box->directory->child('pager')->lines({ chomp => 1 }) }

sub await_page ($box, $pattern) {
    return wait_until "a page matches $pattern", sub {
        (grep { /$pattern/ } pages($box))[-1];
    };
}

sub await_all_clear ($box) {
    my $is_clear = sub {
        my %state = map { reverse /\A(\S+) (\S+)/ } pages($box);
        return !grep { $_ ne 'resolved' } values %state;
    };
    my $is_cleared = eval { wait_until 'every alert is cleared', $is_clear };
    return ok($is_cleared, 'each is cleared') || diag map { "$_\n" } pages($box);
}

scenario 'a bad night gives a handful of alerts, each later cleared' => sub {
    my $box = with_pager(cluster(gtid => 1, semisync => 1), failover_cooldown => 0);
    my ($primary, $second, $third) = $box->databases;
    my $monitor = $box->monitor;
    my $writer  = $box->writer(1, pause => 0.02);
    $third->crash;
    like await_page($box, qr{firing app/server/\Q$third\E}),
        qr/--severity=warning .*cannot be reached. See 'regent status'/,
        'an alert has a key, a severity, the cause and a command';
    $third->start;
    await_all_clear($box);

    $primary->crash;
    await_page($box, qr{firing app/failover/.*verdict: lossless});
    await_page($box, qr{firing app/server/\Q$primary\E});
    $monitor->stop;
    $monitor = $box->monitor;
    $primary->start;
    await_all_clear($box);
    my @fired = map { /\Afiring (\S+)/ } pages($box);
    cmp_ok scalar @fired, '<=', 6, "they are few: @fired";
    is scalar(grep { /failover/ } @fired), 1, 'and a new monitor repeats none';
};

scenario 'status and the pager know of a forgotten pause, lost semi-sync and a failover by hand' => sub {
    my $box       = with_pager(cluster(gtid => 1, semisync => 1), remind_after => 1, secondary_check_script => 'false');
    my ($primary) = $box->databases;
    my $monitor   = $box->monitor;
    is $box->regent('test-alert')->exit_code, 0, 'a test alert';
    is_deeply [map { /\A(\S+ \S+)/ } pages($box)], ['firing app/test', 'resolved app/test'], 'comes with its all-clear';

    $box->regent('pause', '--reason', 'the move');
    await_page($box, qr{firing app/paused .*the move.*'regent resume'});
    like $box->regent('status')->stdout, qr/^Next: +regent resume\n.*^Pause: +by \S+, since .*UTC.*the move/ms,
        'status shows it';
    $box->regent('resume');

    $primary->sql('SET GLOBAL rpl_semi_sync_master_enabled = 0');
    await_page($box, qr{firing app/semisync });
    my $status = status_of($box);
    ok !$status->{ok}, 'status is red without semi-sync';
    obey($box, $status->{summary}{reason});
    await_all_clear($box);

    $primary->crash;
    await_page($box, qr{firing app/refusal --severity=error});
    my $screen = $box->regent('status')->stdout;
    like $screen,   qr/^Reason: .*secondary_check_script objects/m, 'a refusal in force is the reason';
    unlike $screen, qr/would promote/,                              'and no failover is promised';
    $box->regent('failover', '--yes');
    await_page($box, qr{firing app/failover/.*on an order});
    await_page($box, qr{resolved app/refusal});
};

done_testing;
