package Regent::Command::TestAlert;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use Regent::Util::Async 'wall_time';
use Regent::Util::Error 'fail';

sub flags ($self) { return qw(severity=s yes|y dry-run json) }

sub run ($self) {
    my $severity = $self->option('severity') // 'error';
    fail(usage => '--severity takes info, warning or error') if $severity !~ /\A(?:info|warning|error)\z/;
    my @routes = grep { $self->config->get($_) } qw(alert_script webhook_url)
        or fail(usage => 'alerts go only to the log. Set alert_script or webhook_url under [server default] in '
            . $self->config->file);

    my ($cluster, %signature) = ($self->cluster, $self->signature);
    my $alert = {
        topic    => 'test',
        severity => $severity,
        since    => wall_time,
        text     => "a test by $signature{by}; nothing is wrong"
    };
    my @messages = map { $cluster->alerts->message($alert, $_) } qw(firing resolved);
    $cluster->log->add_listener(sub ($, $text) { $self->remark($text) });
    $cluster->routes->test_alert($_)->get for $self->option('dry-run') ? () : @messages;
    my $verb = $self->option('dry-run') ? 'Would send' : 'Sent';
    $self->print_result({ routes => \@routes, alerts => \@messages },
        "$verb a test alert and its all-clear to " . join(' and ', @routes) . '.');
    return 0;
}

1;

__END__

=head1 NAME

regent test-alert - send an alert and its all-clear

=head1 SYNOPSIS

  regent test-alert [--conf FILE] [--severity info|warning|error] [--dry-run] [--json]

=head1 DESCRIPTION

Sends them to C<alert_script> and C<webhook_url>, as the monitor would; so run it as the monitor's user. The default
severity is C<error>, which should wake somebody.

=head1 EXIT CODES

0 every route took both, 1 one failed, 2 bad usage or config.

=cut
