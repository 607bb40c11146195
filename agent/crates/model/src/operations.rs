//! The operations of AWS's S3 API, and what tells each from the others.

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Service,
    Bucket,
    Object,
}

pub const UNKNOWN: &str = "s3.Unknown";
/// The one operation whose path is not a bucket.
pub const WRITE_GET_OBJECT_RESPONSE: &str = "s3.WriteGetObjectResponse";
/// Stands among the query keys for the header `x-amz-copy-source`.
pub const COPY: &str = "x-amz-copy-source";

type Rule = (&'static [&'static str], &'static str);

pub fn name(scope: Scope, method: &str, has: impl Fn(&str) -> bool) -> &'static str {
    let rules = OPERATIONS.iter().find(|group| (group.0, group.1) == (scope, method));
    let rule =
        rules.and_then(|group| group.2.iter().find(|(keys, _)| keys.iter().all(|key| has(key))));
    rule.map_or(UNKNOWN, |(_, name)| name)
}

/// The method of the operation with this span name, in any case.
pub fn method_of(span_name: &str) -> Option<&'static str> {
    let has_it =
        |rules: &[Rule]| rules.iter().any(|(_, name)| name.eq_ignore_ascii_case(span_name));
    OPERATIONS.iter().find(|(_, _, rules)| has_it(rules)).map(|(_, method, _)| *method)
}

/// In each group the first rule whose query keys are all present wins.
#[rustfmt::skip]
const OPERATIONS: &[(Scope, &str, &[Rule])] = &[
    (Scope::Service, "GET", &[
        (&["events"], "s3.ListenNotification"),
        (&[], "s3.ListBuckets"),
    ]),
    (Scope::Bucket, "DELETE", &[
        (&["analytics", "id"], "s3.DeleteBucketAnalyticsConfiguration"),
        (&["intelligent-tiering", "id"], "s3.DeleteBucketIntelligentTieringConfiguration"),
        (&["inventory", "id"], "s3.DeleteBucketInventoryConfiguration"),
        (&["metrics", "id"], "s3.DeleteBucketMetricsConfiguration"),
        (&["cors"], "s3.DeleteBucketCors"),
        (&["encryption"], "s3.DeleteBucketEncryption"),
        (&["lifecycle"], "s3.DeleteBucketLifecycle"),
        (&["metadataConfiguration"], "s3.DeleteBucketMetadataConfiguration"),
        (&["metadataTable"], "s3.DeleteBucketMetadataTableConfiguration"),
        (&["ownershipControls"], "s3.DeleteBucketOwnershipControls"),
        (&["policy"], "s3.DeleteBucketPolicy"),
        (&["replication"], "s3.DeleteBucketReplication"),
        (&["tagging"], "s3.DeleteBucketTagging"),
        (&["website"], "s3.DeleteBucketWebsite"),
        (&["publicAccessBlock"], "s3.DeletePublicAccessBlock"),
        (&[], "s3.DeleteBucket"),
    ]),
    (Scope::Bucket, "GET", &[
        (&["analytics", "id"], "s3.GetBucketAnalyticsConfiguration"),
        (&["intelligent-tiering", "id"], "s3.GetBucketIntelligentTieringConfiguration"),
        (&["inventory", "id"], "s3.GetBucketInventoryConfiguration"),
        (&["metrics", "id"], "s3.GetBucketMetricsConfiguration"),
        (&["session"], "s3.CreateSession"),
        (&["abac"], "s3.GetBucketAbac"),
        (&["accelerate"], "s3.GetBucketAccelerateConfiguration"),
        (&["acl"], "s3.GetBucketAcl"),
        (&["cors"], "s3.GetBucketCors"),
        (&["default-storage-class"], "s3.GetBucketDefaultStorageClass"),
        (&["encryption"], "s3.GetBucketEncryption"),
        (&["lifecycle"], "s3.GetBucketLifecycleConfiguration"),
        (&["location"], "s3.GetBucketLocation"),
        (&["logging"], "s3.GetBucketLogging"),
        (&["metadataConfiguration"], "s3.GetBucketMetadataConfiguration"),
        (&["metadataTable"], "s3.GetBucketMetadataTableConfiguration"),
        (&["notification"], "s3.GetBucketNotificationConfiguration"),
        (&["ownershipControls"], "s3.GetBucketOwnershipControls"),
        (&["policy"], "s3.GetBucketPolicy"),
        (&["policyStatus"], "s3.GetBucketPolicyStatus"),
        (&["replication"], "s3.GetBucketReplication"),
        (&["requestPayment"], "s3.GetBucketRequestPayment"),
        (&["tagging"], "s3.GetBucketTagging"),
        (&["versioning"], "s3.GetBucketVersioning"),
        (&["website"], "s3.GetBucketWebsite"),
        (&["object-lock"], "s3.GetObjectLockConfiguration"),
        (&["publicAccessBlock"], "s3.GetPublicAccessBlock"),
        (&["analytics"], "s3.ListBucketAnalyticsConfigurations"),
        (&["intelligent-tiering"], "s3.ListBucketIntelligentTieringConfigurations"),
        (&["inventory"], "s3.ListBucketInventoryConfigurations"),
        (&["metrics"], "s3.ListBucketMetricsConfigurations"),
        (&["uploads"], "s3.ListMultipartUploads"),
        (&["versions"], "s3.ListObjectVersions"),
        (&["list-type"], "s3.ListObjectsV2"),
        (&["events"], "s3.ListenBucketNotification"),
        (&[], "s3.ListObjects"),
    ]),
    (Scope::Bucket, "HEAD", &[
        (&[], "s3.HeadBucket"),
    ]),
    (Scope::Bucket, "POST", &[
        (&["metadataConfiguration"], "s3.CreateBucketMetadataConfiguration"),
        (&["metadataTable"], "s3.CreateBucketMetadataTableConfiguration"),
        (&["delete"], "s3.DeleteObjects"),
        (&[], "s3.PostObject"),
    ]),
    (Scope::Bucket, "PUT", &[
        (&["analytics", "id"], "s3.PutBucketAnalyticsConfiguration"),
        (&["intelligent-tiering", "id"], "s3.PutBucketIntelligentTieringConfiguration"),
        (&["inventory", "id"], "s3.PutBucketInventoryConfiguration"),
        (&["metrics", "id"], "s3.PutBucketMetricsConfiguration"),
        (&["abac"], "s3.PutBucketAbac"),
        (&["accelerate"], "s3.PutBucketAccelerateConfiguration"),
        (&["acl"], "s3.PutBucketAcl"),
        (&["cors"], "s3.PutBucketCors"),
        (&["default-storage-class"], "s3.PutBucketDefaultStorageClass"),
        (&["encryption"], "s3.PutBucketEncryption"),
        (&["lifecycle"], "s3.PutBucketLifecycleConfiguration"),
        (&["logging"], "s3.PutBucketLogging"),
        (&["notification"], "s3.PutBucketNotificationConfiguration"),
        (&["ownershipControls"], "s3.PutBucketOwnershipControls"),
        (&["policy"], "s3.PutBucketPolicy"),
        (&["replication"], "s3.PutBucketReplication"),
        (&["requestPayment"], "s3.PutBucketRequestPayment"),
        (&["tagging"], "s3.PutBucketTagging"),
        (&["versioning"], "s3.PutBucketVersioning"),
        (&["website"], "s3.PutBucketWebsite"),
        (&["object-lock"], "s3.PutObjectLockConfiguration"),
        (&["publicAccessBlock"], "s3.PutPublicAccessBlock"),
        (&["metadataAnnotationTable"], "s3.UpdateBucketMetadataAnnotationTableConfiguration"),
        (&["metadataInventoryTable"], "s3.UpdateBucketMetadataInventoryTableConfiguration"),
        (&["metadataJournalTable"], "s3.UpdateBucketMetadataJournalTableConfiguration"),
        (&[], "s3.CreateBucket"),
    ]),
    (Scope::Object, "DELETE", &[
        (&["uploadId"], "s3.AbortMultipartUpload"),
        (&["annotation"], "s3.DeleteObjectAnnotation"),
        (&["tagging"], "s3.DeleteObjectTagging"),
        (&[], "s3.DeleteObject"),
    ]),
    (Scope::Object, "GET", &[
        (&["part", "uploadId", "partNumber"], "s3.GetPart"),
        (&["annotation", "annotationName"], "s3.GetObjectAnnotation"),
        (&["acl"], "s3.GetObjectAcl"),
        (&["attributes"], "s3.GetObjectAttributes"),
        (&["legal-hold"], "s3.GetObjectLegalHold"),
        (&["retention"], "s3.GetObjectRetention"),
        (&["tagging"], "s3.GetObjectTagging"),
        (&["torrent"], "s3.GetObjectTorrent"),
        (&["annotation"], "s3.ListObjectAnnotations"),
        (&["uploadId"], "s3.ListParts"),
        (&[], "s3.GetObject"),
    ]),
    (Scope::Object, "HEAD", &[
        (&[], "s3.HeadObject"),
    ]),
    (Scope::Object, "POST", &[
        (&["uploadId"], "s3.CompleteMultipartUpload"),
        (&["uploads"], "s3.CreateMultipartUpload"),
        (&["restore"], "s3.RestoreObject"),
        (&["select"], "s3.SelectObjectContent"),
    ]),
    (Scope::Object, "PUT", &[
        (&[COPY, "partNumber", "uploadId"], "s3.UploadPartCopy"),
        (&["partNumber", "uploadId"], "s3.UploadPart"),
        (&[COPY], "s3.CopyObject"),
        (&["acl"], "s3.PutObjectAcl"),
        (&["annotation"], "s3.PutObjectAnnotation"),
        (&["legal-hold"], "s3.PutObjectLegalHold"),
        (&["retention"], "s3.PutObjectRetention"),
        (&["tagging"], "s3.PutObjectTagging"),
        (&["renameObject"], "s3.RenameObject"),
        (&["encryption"], "s3.UpdateObjectEncryption"),
        (&[], "s3.PutObject"),
    ]),
];
