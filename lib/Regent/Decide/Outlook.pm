package Regent::Decide::Outlook;

use v5.26;
use warnings;
use experimental 'signatures';

# In plain words, what this cluster would lose in each kind of failure, and what to change.

use Exporter 'import';
use List::Util 'max';
use Regent::Decide::Topology 'voters';

our @EXPORT_OK = qw(outlook);

sub _strict ($settings) {
    return $settings->{semisync} ? 'a monitor, which sets up semisync' : 'strict semi-sync: semisync=1 in the config';
}

sub outlook ($survey, $primary, $plans) {
    my ($settings, $semisync) = ($survey->{settings}, $plans->{host_loss}{semisync});
    my $reads_tail = $primary->{helper} && !($primary->{abilities} // {})->{binlog};
    my $grace      = $settings->{failover_grace};
    my $silence    = max $grace, $settings->{failure_timeout};
    my $unsent     = 'commits that no replica had received are lost'
        . (
        $settings->{max_loss} eq 'off'
        ? ''
        : "; if they span more than $settings->{max_loss} s, Regent waits for an operator"
        );
    my $nothing = 'no acknowledged write is lost, thanks to semi-sync';
    return {
        detection => ($grace ? "a crash is acted on after $grace s" : 'a crash is seen at once')
            . ", a silent primary after $silence s"
            . (
            $settings->{host_timeout} ? ', a silent host after ' . max($grace, $settings->{host_timeout}) . ' s' : ''
            ),
        crash => $reads_tail ? q{nothing is lost: the rest of the primary's binlog is read over SSH}
        : $semisync->{proves_nothing_lost} ? $nothing
        : "$unsent. To prevent that, let Regent read the primary's binlog over SSH",
        power_cut => $semisync->{proves_nothing_lost} ? $nothing
        : "$unsent. To prevent that, use " . _strict($settings),
        partition => _partition($survey, $primary, $semisync),
    };
}

sub _partition ($survey, $primary, $semisync) {
    my $settings = $survey->{settings};
    return 'a primary that is cut off can acknowledge no write, so there are never two writers' if $semisync->{fences};
    return 'shutdown_script powers a cut-off primary off; what it acknowledged until then is lost'
        if $settings->{power_off};
    return 'a primary that is cut off closes itself before another opens; what it acknowledged until then is lost'
        if $settings->{self_fence};
    return 'require_fence keeps Regent from replacing a primary that is cut off' if $settings->{require_fence};
    return
        'a primary that is cut off goes on taking writes beside the new one, and those are lost. To prevent that, use '
        . _strict($settings)
        . (voters($survey, $primary->{id}) > 1 ? ', or self_fence=1' : '')
        . ', or a shutdown_script';
}

1;
