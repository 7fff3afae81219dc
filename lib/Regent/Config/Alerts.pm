package Regent::Config::Alerts;

use v5.26;
use warnings;
use experimental 'signatures';

# Every kind of alert. An alert's topic is its kind, and then whatever tells it from others of that kind.

use Exporter 'import';

our @EXPORT_OK = qw(alert_kind alert_kinds);

# severity  error: wake somebody; warning: it can wait for the morning; info: for the record
# next      the command to type, unless the text names one
# after     it is sent only if it lasts for so many seconds
# ends      for one that nothing else clears: when the cluster is `whole` again, or after so many seconds
my %KIND = (
    acker             => { severity => 'warning', ends => 'whole' },
    adoption          => { severity => 'warning', ends => 'whole' },
    announce          => { severity => 'error' },
    blocked           => { severity => 'warning', after => 3 },
    boot_read_only    => { severity => 'warning', next  => 'regent check', ends => 3600 },
    damaged           => { severity => 'error' },
    demote            => { severity => 'error', ends => 'whole' },
    diagnosis         => { severity => 'error', ends => 'whole' },
    drained           => { severity => 'warning' },
    failover          => { severity => 'warning', ends => 'whole' },
    guarantee         => { severity => 'warning', next => 'regent check' },
    guard             => { severity => 'error',   next => 'regent check' },
    holes             => { severity => 'warning' },
    internal          => { severity => 'error', ends => 600 },
    log               => { severity => 'warning' },
    not_ready         => { severity => 'warning', next => 'regent check' },
    obstacle          => { severity => 'error',   ends => 'whole' },
    orphan            => { severity => 'warning', ends => 'whole' },
    paused            => { severity => 'warning' },
    ping              => { severity => 'warning' },
    proxy             => { severity => 'error', after => 3, next => 'regent check' },
    pruning           => { severity => 'warning' },
    receiver          => { severity => 'warning', ends => 'whole' },
    refusal           => { severity => 'error',   ends => 'whole' },
    rejoin            => { severity => 'warning', ends => 'whole', after => 6 },
    relapse           => { severity => 'warning', ends => 'whole' },
    reload            => { severity => 'error',   next => 'regent check' },
    restart           => { severity => 'warning', ends => 'whole' },
    roll              => { severity => 'warning' },
    schedule          => { severity => 'warning', next  => 'regent history', ends => 3600 },
    semisync          => { severity => 'warning', after => 3 },
    server            => { severity => 'warning', after => 2 },
    set_aside         => { severity => 'error' },
    stall             => { severity => 'error' },
    standby           => { severity => 'info' },
    store             => { severity => 'error' },
    test              => { severity => 'info' },
    topology          => { severity => 'error', after => 2 },
    trial             => { severity => 'error' },
    unfinished        => { severity => 'error' },
    waiting_operation => { severity => 'warning' },
);

sub alert_kinds () {
    my @names = sort keys %KIND;
    return @names;
}

sub alert_kind ($topic) {
    my $name = $topic =~ s/ .*//sr;
    return { name => $name, next => 'regent status', ($KIND{$name} // die "there is no alert '$name'\n")->%* };
}

1;
