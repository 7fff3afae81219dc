package Regent::Util::Error;

use v5.26;
use warnings;
use experimental 'signatures';

use Exporter 'import';
use Scalar::Util 'blessed';
use overload '""' => sub ($self, @) { $self->{message} }, fallback => 1;

our @EXPORT_OK = qw(fail error_kind error_code error_text without_passwords);

# For statements that a server quotes: everything from the first word that may introduce a password.
sub without_passwords ($text) { return $text =~ s/\b(IDENTIFIED|(?:\w+_)?PASSWORD(?=\s*(?:[=('"]|FOR\b))).*/$1 .../sir }

sub new ($class, $kind, $message, %detail) { return bless { %detail, kind => $kind, message => $message }, $class }

sub fail ($kind, $message, %detail) { die __PACKAGE__->new($kind, $message, %detail) }

sub error_kind ($error) { return blessed $error && $error->isa(__PACKAGE__) ? $error->{kind} : 'bug' }
sub error_code ($error) { return error_kind($error) eq 'bug'                ? 0              : $error->{code} // 0 }
sub error_text ($error) { return "$error" =~ s/\s+\z//r }

1;

__END__

=head1 NAME

Regent::Util::Error - the one exception class

=head1 DESCRIPTION

C<fail($kind, $message)> throws. Anything else that is thrown has the kind C<bug>. The kinds that callers tell
apart:

=over

=item C<usage>

The command line or the configuration is wrong.

=item C<refused>

A safety rule forbids the action.

=item C<sql>, C<unreachable>, C<timeout>

A server returned an error (see C<error_code>), could not be reached, or did not answer in time.

=item C<lock>

This manager does not hold, or no longer holds, the cluster's lock.

=item C<gate>, C<discard>

The gate objects to a dangerous act; the latter, to discarding a relay log.

=item C<mismatch>, C<superseded>

The servers no longer match a journal; or another manager has seen to its operation.

=item C<connection>, C<replication>, C<applier>, C<diverged>, C<deferred>

A replica cannot reach its source, has stopped with an error, has what its source lacks, or needs more time.

=item C<gap>, C<corrupt>, C<unreadable>

A log does not continue from the position asked for, is damaged, or cannot be opened.

=back

=cut
