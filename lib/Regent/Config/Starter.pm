package Regent::Config::Starter;

use v5.26;
use warnings;
use experimental 'signatures';

# The text of a first config.

use Exporter 'import';
use List::Util 'pairkeys';
use Regent::Config::Edit 'section_text';

our @EXPORT_OK = 'starter_text';

my @SUGGESTIONS = (
    [semisync    => 1,        'Each commit waits for a replica, so that a power cut loses nothing.'],
    [ssh_user    => 'regent', q{SSH lets Regent rescue the end of a crashed primary's binlog.}],
    [webhook_url => 'https://example.com/alerts', q{Where alerts go; 'regent test-alert' tries it.}],
);

# $defaults are pairs. Each server has hostname, port and is_second_tier. $gaps are sentences about what was not found.
sub starter_text ($defaults, $servers, $gaps) {
    my %is_set      = map { $_ => 1 } pairkeys @$defaults;
    my @suggestions = map { "\n# $_->[2]\n#$_->[0]=$_->[1]\n" } grep { !$is_set{ $_->[0] } } @SUGGESTIONS;
    my $port        = +{@$defaults}->{port} // 3306;
    return join '', "# Written by 'regent init'. After a change, run 'regent check', and send the monitor SIGHUP.\n",
        section_text('server default', @$defaults), @suggestions,
        "\n# In any order: Regent asks the servers which one is the primary.",
        map({ "\n" . _section($_ + 1, $servers->[$_], $port) } 0 .. $#$servers),
        map { "\n# Not found: " . tr/\r\n/  /r . "\n" } @$gaps;
}

sub _section ($number, $server, $usual_port) {
    return section_text(
        "server$number",
        hostname => $server->{hostname},
        $server->{port} == $usual_port ? ()                      : (port => $server->{port}),
        $server->{is_second_tier}      ? (multi_tier_slave => 1) : ()
    );
}

1;
